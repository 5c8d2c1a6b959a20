name: wandb
project: ${oc.env:WANDB_PROJECT,segexp}
entity: ${oc.env:WANDB_ENTITY,null}
