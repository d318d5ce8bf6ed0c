//! Runs a case of an expert block, and checks what it wrote.

use lowbit_formats::DType;
use lowbit_formats::cases::{MoeCase, Tensor};
use lowbit_formats::op::Matrix;
use lowbit_formats::reference::{Comparison, Expected};

use super::failure::Failure;
use super::guarded::{Guarded, Placement};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::launch::{ChoicesAt, MoeLaunch};
use crate::moe::Moe;

/// The case's block, with its settings.
pub fn moe_for(device: &Device, case: &MoeCase) -> Result<Moe> {
    let block = case.norm.iter().try_fold(Moe::new(device, &case.block)?, Moe::with_norm)?;
    Ok(block.beta(case.beta).accumulation(case.spec.accumulation))
}

/// Runs a case once on a block of this device, and gives y's bytes with no gaps, if nothing else was written.
pub fn run_moe(
    device: &Device,
    block: &Moe,
    case: &MoeCase,
    placement: Placement,
) -> Result<Vec<u8>, Failure> {
    let (shape @ [m, _], top_k) = (case.output_shape(), case.spec.top_k);
    let matrix = |tensor: &Tensor| {
        Guarded::new(device, tensor.as_matrix().dtype(), shape, placement, tensor.as_bytes())
    };
    let (x, c) = (matrix(&case.x)?, case.c.as_ref().map(matrix).transpose()?);
    let (ids, weights) = (Guarded::vector(device, &case.ids)?, Guarded::vector(device, &case.weights)?);
    let y = Guarded::new(device, case.spec.y, shape, placement, &[])?;
    let workspace = Guarded::workspace(device, block.workspace_bytes(m, top_k)?)?;
    let choices = ChoicesAt::new(ids.operand().address, DType::I32, weights.operand().address, top_k);
    let launch = MoeLaunch {
        c: c.as_ref().map(Guarded::operand),
        choices: case.operation().choices.map(|_| choices),
        ..MoeLaunch::new(m, x.operand(), y.operand(), device.stream().raw())
    };
    // SAFETY: the operands have these shapes, and reading them back waits for this stream.
    unsafe { block.launch(&launch.workspace(workspace.operand().address, workspace.row_bytes())) }?;

    workspace.read("the workspace")?;
    x.check_unchanged("x", case.x.as_bytes())?;
    ids.check_unchanged("the expert ids", bytemuck::cast_slice(&case.ids))?;
    weights.check_unchanged("the expert weights", bytemuck::cast_slice(&case.weights))?;
    c.iter().zip(&case.c).try_for_each(|(c, original)| c.check_unchanged("c", original.as_bytes()))?;
    if block.take_routing_fault()? {
        return Err(Failure::StrayWrite("sound expert ids were reported as bad ones".into()));
    }
    y.read("y")
}

/// Holds [`run_moe`]'s output against `expected`.
pub fn check_moe(
    device: &Device,
    block: &Moe,
    case: &MoeCase,
    placement: Placement,
    expected: &Expected,
) -> Result<Comparison, Failure> {
    let (y, shape) = (run_moe(device, block, case, placement)?, case.output_shape());
    let y = Matrix::from_bytes(case.spec.y, &y, shape, shape[1]).map_err(Error::from)?;
    Ok(expected.check_matrix(y).map_err(Box::new)?)
}
