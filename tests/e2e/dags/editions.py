"""A versioned bundle, as one in git is. Each version is a folder, and a knob names the latest."""

from airflow.dag_processing.bundles.base import BaseDagBundle
from steps import HOME, knob


class Editions(BaseDagBundle):
    supports_versioning = True

    @property
    def path(self):
        return HOME / "editions" / (self.version or self.get_current_version())

    def get_current_version(self):
        return knob("edition", "first")

    def refresh(self):
        pass
