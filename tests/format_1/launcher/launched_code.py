from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
