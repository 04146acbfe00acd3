"""The chat page, the review page, and the HTML view of an answer."""
