//! What expert blocks ask of the driver.

use lowbit::formats::cases::{MoeCase, MoeFamily, MoeSpec, Op};
use lowbit::harness::moe_for;
use lowbit::launch::{ChoicesAt, MoeLaunch, Operand};
use lowbit::{DType, Device, Moe, RawStream, bf16};

use crate::capturable::only_launches;
use crate::mock::{self, with_driver};

const HIDDEN: usize = 256;
const TOP_K: usize = 2;
const MOST_TOKENS: usize = 700;
const STREAM: usize = 0x5000;

/// A block of eight experts, which is ready for [`MOST_TOKENS`].
fn prepared(device: &Device, op: Op, family: MoeFamily, norm: bool) -> Moe {
    let mut spec = MoeSpec::new(op, [1, HIDDEN, 256], [8, TOP_K], 1);
    (spec.family, spec.norm) = (family, norm);
    let block = moe_for(device, &MoeCase::generate(&spec).unwrap()).unwrap();
    block.prepare(MOST_TOKENS, TOP_K).unwrap();
    block
}

/// The kernels that one launch takes. It must do nothing else.
fn launches(device: &Device, block: &Moe, m: usize, dtype: DType, is_routed: bool) -> usize {
    let [x, y, table] = [(); 3].map(|()| device.zeros::<bf16>([m, HIDDEN]).unwrap());
    let bytes = block.workspace_bytes(m, TOP_K).unwrap();
    let workspace = device.zeros::<u8>([bytes]).unwrap();
    let x = Operand { dtype, ..x.operand() };
    let mut launch = MoeLaunch::new(m, x, y.operand(), RawStream::from_ptr(STREAM as _))
        .workspace(workspace.address(), bytes);
    launch.choices = is_routed.then(|| ChoicesAt::new(table.address(), DType::I32, table.address(), TOP_K));
    let what = format!("{m} {dtype} tokens, as {}", block.describe(m, TOP_K).unwrap());
    // SAFETY: the mock runs nothing.
    let count = only_launches(&what, || unsafe { block.launch(&launch) }.unwrap());
    assert_eq!(mock::last_launch()[5], STREAM);
    count
}

#[test]
fn after_prepare_a_launch_only_launches() {
    let check = |ops: &[Op]| {
        let device = Device::best().unwrap();
        for &op in ops {
            for (family, norm) in [(MoeFamily::Mixtral, false), (MoeFamily::Qwen2, true)] {
                let block = prepared(&device, op, family, norm);
                for m in [1, 2, 17, 128, 129, 300, MOST_TOKENS] {
                    for (dtype, is_routed) in [(DType::Bf16, false), (DType::F16, true)] {
                        assert!(launches(&device, &block, m, dtype, is_routed) >= 2);
                    }
                }
            }
        }
    };
    with_driver("none", || check(Op::ALL));
    with_driver("ada", || check(Op::ALL));
}

#[test]
fn a_call_makes_only_the_launches_that_it_needs() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        // For one token, a few and many. Beside one or two products and the sum come a sort and the readying of rows.
        for (op, norm, counts) in
            [(Op::Int4, false, [2, 4, 3]), (Op::Int4, true, [3, 5, 4]), (Op::Fp8, true, [5, 6, 6])]
        {
            let block = prepared(&device, op, MoeFamily::Mixtral, norm);
            let count = |is_routed| [1, 4, 300].map(|m| launches(&device, &block, m, DType::Bf16, is_routed));
            assert_eq!((count(true), count(false)), (counts, counts.map(|count| count + 2)), "{op}");
        }
    });
}
