"""It runs in the store's process, which imports it by name."""


class EachOnce:
    """Fails the first request of each kind on each key."""

    def __init__(self, failure):
        self.failure, self.seen = failure, set()

    def __call__(self, request):
        if (request.api, request.key) in self.seen:
            return None
        self.seen.add((request.api, request.key))
        return self.failure
