# FORWARD
from graphrl.specs.convert import graphs_under as graphs_under
from graphrl.specs.convert import read_column as read_column
from graphrl.specs.convert import read_columns as read_columns
from graphrl.specs.convert import read_steps as read_steps
