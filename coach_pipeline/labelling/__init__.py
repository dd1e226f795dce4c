"""From the line's images to the next model's labels: review batches and their corrections."""
