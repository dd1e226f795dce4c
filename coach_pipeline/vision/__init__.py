"""Images, labels, boxes, masks, tiles and drawing. It is copied into the image."""
