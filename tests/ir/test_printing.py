"""Programs as text."""

import tinynet as tn
from tinynet import ops

AS_WRITTEN = """\
%0 = input : f32[N,2,8,8]
%1 = conv(%0, $weight, stride=2, padding='same') : f32[N,4,4,4]
%2 = index(%1, items=((None,None,2))) : f32[N,2,4,4]
%3 = multiply($weight#1, 0.5) : f32[]
check %0
update $weight#1 = %3
return %2"""

LOWERED = """\
%0 = input : f32[N,2,8,8]
%1 = gather(%0, $weight, geometry={2x8x8 to 4x4x4, kernel 3x3, stride 2x2}) : f32[N,4,4,4]
%2 = extract(%1, ranges=(0:4:2,0:4,0:4)) : f32[N,2,4,4]
%3 = multiply($weight#1, 0.5) : f32[]
check %0
update $weight#1 = %3
return %2"""


def test_a_program_prints_its_ops_checks_updates_and_outputs():
    x, weight, namesake = tn.Input((2, 8, 8)), tn.Variable("weight", (4, 2, 3, 3)), tn.Variable("weight", ())
    y = ops.conv(x, weight, stride=2, padding="same")[::2]
    program = tn.Program((x,), (y,), (x,), {namesake: namesake * 0.5})
    assert str(program) == AS_WRITTEN
    assert str(program.lower()) == LOWERED
