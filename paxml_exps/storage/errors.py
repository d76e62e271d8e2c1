"""What a disk or a bucket can answer, by type. None of these shows that a file is damaged."""

from paxml_exps.errors import ExpsError, InputError, StoppedError


class StorageError(ExpsError):
    """The disk or the bucket did not do what it was asked."""


class MissingError(StorageError, InputError):
    """The file is not there."""


class NoBucketError(StorageError, InputError):
    """The bucket is not there."""


class ForbiddenError(StorageError, InputError):
    """The user has no right to it."""


class EncodingError(StorageError, InputError):
    """The object's Content-Encoding keeps it from being read."""


class FullError(StorageError):
    """The disk has no room."""

    @classmethod
    def of(cls, place: object) -> "FullError":
        return cls(f"The disk that holds {place} is full. Free some space, and run this again.")


class ConflictError(StorageError):
    """Someone else wrote the file first."""


class UnavailableError(StorageError):
    """The failure is of a kind that passes, but it outlasted all our tries."""

    exit_status = StoppedError.exit_status

    @classmethod
    def of(cls, place: object, answer: object) -> "UnavailableError":
        return cls(
            f"{place} is unavailable ({answer}). Nothing is damaged: run this again when the "
            "bucket answers."
        )
