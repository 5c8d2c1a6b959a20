name: acdc
root: ${oc.env:ACDC_ROOT,null}
