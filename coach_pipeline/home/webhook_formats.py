"""An event as each chat service wants it. A user's text never becomes a mention or a link."""

from typing import Any, Literal
from urllib.parse import urlsplit

WebhookFormat = Literal["auto", "json", "slack", "teams", "google-chat"]

_OF_DOMAIN: dict[str, WebhookFormat] = {
    "hooks.slack.com": "slack",
    "chat.googleapis.com": "google-chat",
    "logic.azure.com": "teams",
    "api.powerplatform.com": "teams",
    "webhook.office.com": "teams",
}


def format_for(url: str, chosen: WebhookFormat) -> WebhookFormat:
    """Return the format that was chosen, or else that of the service at that address."""
    if chosen != "auto":
        return chosen
    host = f".{urlsplit(url).hostname}"
    return next(
        (name for domain, name in _OF_DOMAIN.items() if host.endswith(f".{domain}")), "json"
    )


def formatted(body: dict[str, Any], name: WebhookFormat) -> dict[str, Any]:
    if name == "slack":
        return {"text": body["text"], "mrkdwn": False}
    if name == "google-chat":
        # It refuses other fields, and has no escape for the < that starts a mention.
        return {"text": body["message"].replace("<", "\N{FULLWIDTH LESS-THAN SIGN}")}
    if name == "teams":
        # A TextBlock would be read as Markdown.
        text = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": body["message"]}]}
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [text]}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        return {"type": "message", "attachments": [attachment]}
    return body
