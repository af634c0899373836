from decodecli.files.text import files_in as files_in  # SHIM
