name: concat
