name: synapse
root: ${oc.env:SYNAPSE_ROOT,null}
class_order: transunet  # of preprocessed files; raw ones have fixed ids
