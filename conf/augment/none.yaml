# Every default of the spec is "no change".
