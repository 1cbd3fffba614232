class Echo:
    def reset(self, row, seed):
        self.seed = seed
        return "Go on."

    def step(self, message):
        if len(message) == 5:
            raise KeyError("no such move")
        return str(self.seed % 10), len(message) % 3
