workspace(name = "tfinputs_workspace")
