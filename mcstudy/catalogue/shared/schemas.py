"""Sample schemas that several designs share."""

from mcstudy.model.schema import Schema, Variable

GROUP_VARIABLE = Variable("group", kind="category", role="group")

ONE_SAMPLE = Schema(Variable("y"), size_parameters=("n",))
TWO_GROUPS = Schema(Variable("y", ("y1", "y2")), size_parameters=("n", "n2"))
