from trunkline.passes.rewrite import Rules

RULES = Rules()
