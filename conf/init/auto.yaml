name: ${segexp.if:${segexp.is_plugin:${model.architecture}},own,he_fan_out}
