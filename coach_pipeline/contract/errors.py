"""The errors that a user can fix. Each message names the cause and the fix."""


class CoachError(Exception):
    """The base of every error that coach raises on purpose."""


class DatasetError(CoachError):
    """A dataset cannot be trained on as it stands."""


class SettingsError(CoachError):
    """A setting or parameter is unknown or out of range."""


class SetupError(CoachError):
    """This machine lacks something: podman, an image, base weights or a GPU."""


class TrainingError(CoachError):
    """Training or export started and did not finish."""


class Interrupted(TrainingError):
    """Something outside the work ended it, so another try may succeed."""


class ModelError(CoachError):
    """A model or checkpoint is incomplete, damaged or of another kind."""


class InputError(CoachError):
    """An image, prompt or limit given for inference cannot be used."""


BY_NAME = {error.__name__: error for error in (*CoachError.__subclasses__(), Interrupted)}
