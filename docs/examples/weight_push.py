"""Pushes a trainer's weights into the parameters of a running server, which is another program.

The weights go through two shareable buckets: while the server empties one, the trainer fills the
other. Neither process ever maps the other's tensors, so either may free them or die.

The two ends take any connection with send() and recv(), such as multiprocessing.connection's.
"""

import collections

import devbuf


def described(tensors):
    arrays = {name: devbuf.Array(tensor) for name, tensor in tensors.items()}
    return arrays, [(name, it.dtype, it.shape) for name, it in arrays.items()]


def loads(arrays, capacity):
    """Gives the pieces of each bucketful. A tensor that is cut in two must be contiguous."""
    pieces, room = [], capacity
    for rest in arrays:
        while rest.nbytes > room:
            if rest.nbytes > capacity:
                whole = devbuf.Buffer.wrap(rest)
                pieces.append(whole[:room])
                rest = whole[room:]
            yield pieces
            pieces, room = [], capacity
        pieces.append(rest)
        room -= rest.nbytes
    yield pieces


class Trainer:
    def __init__(self, connection, bucket_bytes=512 << 20):
        self.connection = connection
        self.buckets = [devbuf.Buffer(bucket_bytes, shareable=True) for _ in range(2)]
        connection.send([it.share() for it in self.buckets])

    def push(self, weights):
        """Returns once the server has them all."""
        arrays, manifest = described(weights)
        self.connection.send(manifest)
        if problem := self.connection.recv():
            raise ValueError(problem)
        empty, full = collections.deque(self.buckets), collections.deque()
        for pieces in loads(arrays.values(), len(self.buckets[0])):
            if not empty:
                self.connection.recv()
                empty.append(full.popleft())
            devbuf.gather(empty[0], pieces)  # without a stream, it is over on return
            self.connection.send(self.buckets.index(empty[0]))
            full.append(empty.popleft())
        for _ in full:
            self.connection.recv()


class Server:
    def __init__(self, connection):
        self.connection = connection
        self.buckets = [devbuf.Buffer.attach(token) for token in connection.recv()]

    def receive(self, parameters):
        """Takes one push. Call it between steps, for example once connection.poll() is true.

        Returns False, with nothing written, if the weights do not fit the parameters. An EOFError
        means that the trainer has died, and the parameters may then be partly new.
        """
        arrays, own = described(parameters)
        manifest = self.connection.recv()
        if unknown := set(manifest) - set(own):
            self.connection.send(f"the server has no parameter {min(unknown)}")
            return False
        self.connection.send(None)
        for pieces in loads((arrays[name] for name, _, _ in manifest), len(self.buckets[0])):
            devbuf.scatter(pieces, self.buckets[self.connection.recv()])
            self.connection.send(None)
        return True
