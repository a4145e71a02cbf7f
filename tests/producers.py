"""Arrays of a library that corekernels has never heard of."""


class Producer:
    """Has the DLPack protocol and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    """From before DLPack 1.0: it knows no `max_version`, and its capsules have no flags."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
