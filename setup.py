"""Builds the package from settings.ini. The name and description are in pyproject.toml."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

LAB_EXTENSION = "share/jupyter/labextensions/dtrain_nb"  # where JupyterLab looks for one


class BuildWithQuickstart(build_py):
    """Ships the quickstart inside the package, for `dtrain demo`."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("nbs/tutorials/quickstart.ipynb", f"{self.build_lib}/dtrain_nb")


class WithDataFiles(Distribution):
    """An editable install leaves out `data_files` unless this method exists."""

    def has_data(self) -> bool:
        return True


settings = ConfigParser(delimiters=["="])
settings.read(Path(__file__).parent / "settings.ini", encoding="utf-8")
project = settings["DEFAULT"]
extras = {name: text.split() for name, text in settings["extras"].items() if name not in project}

setup(
    author=project["author"],
    keywords=project["keywords"].split(),
    install_requires=project["requirements"].split(),
    extras_require=extras,
    packages=find_packages(include=["dtrain_nb", "dtrain_nb.*"]),
    distclass=WithDataFiles,
    cmdclass={"build_py": BuildWithQuickstart},
    package_data={"dtrain_nb": ["py.typed"]},
    data_files=[
        (LAB_EXTENSION, ["labextension/package.json"]),
        (f"{LAB_EXTENSION}/static", ["labextension/static/remoteEntry.js"]),
    ],
    entry_points={
        "console_scripts": project["console_scripts"].split(),
        "nbdev": ["dtrain_nb=dtrain_nb._modidx:d"],
    },
)
