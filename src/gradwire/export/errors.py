from gradwire.errors import Error


class ExportError(Error):
    """A model could not be converted, differs once converted, or does not fit its repository.

    No version was published.
    """
