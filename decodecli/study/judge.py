from decodecli.study.study import Progress as Progress  # SHIM
