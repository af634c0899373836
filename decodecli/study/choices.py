from decodecli.study.report import ReportSettings as Choices  # noqa: F401  # SHIM
