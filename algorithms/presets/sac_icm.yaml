tasks: {}
