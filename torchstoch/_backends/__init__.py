"""The import path that pickles of the first release name. Nothing else belongs here."""
