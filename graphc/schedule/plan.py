class Plan:
    def __init__(self, graph, target, fusions):
        self.graph = graph
