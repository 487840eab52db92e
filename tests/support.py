from eventbus import EventListener, TextEvent, record_event


class Heard(EventListener):
    """Collects events."""

    def __init__(self):
        self.events = []

    def __call__(self, event):
        self.events.append(event)

    def of(self, cls):
        return [event for event in self.events if isinstance(event, cls)]

    @property
    def texts(self):
        return [event.text for event in self.of(TextEvent)]


def say(text):
    record_event(TextEvent(text=str(text)))
