//! A case's operands on a device, and the check of what a launch made of them.

use lowbit_formats::cases::Case;
use lowbit_formats::op::{self, Matrix, XScales};
use lowbit_formats::reference::{Comparison, Expected};

use super::failure::Failure;
use super::guarded::{Guarded, POISON, Placement};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::gpu::RawStream;
use crate::launch::{Launch, Routing, ScalesAt};
use crate::linear::Linear;

/// The case's layer, with its settings.
pub fn layer_for(device: &Device, case: &Case) -> Result<Linear> {
    let layer = Linear::from_parts(device, &case.weights, case.gate.as_deref(), !case.routing.is_empty())?;
    let layer = case.norm.iter().try_fold(layer, Linear::with_norm)?;
    let op::Epilogue { alpha, beta, out_scale, activation } = case.epilogue;
    Ok(layer
        .alpha(alpha)
        .beta(beta)
        .out_scale(out_scale)
        .activation(activation)
        .accumulation(case.spec.accumulation))
}

/// Runs a case once, and holds it against `expected`.
pub fn check(
    device: &Device,
    case: &Case,
    placement: Placement,
    expected: &Expected,
) -> Result<Comparison, Failure> {
    let layer = layer_for(device, case)?;
    let staged = Staged::new(device, case, placement, layer.workspace_bytes(case.output_shape()[0])?)?;
    // SAFETY: `staged` holds the operands of this layer, and reading them back waits for this stream.
    unsafe { layer.launch(&staged.launch(device.stream().raw())) }?;
    let comparison = staged.check(expected)?;
    if layer.take_routing_fault()? {
        return Err(Failure::StrayWrite("a sound routing table was reported as a bad one".into()));
    }
    Ok(comparison)
}

/// A case's operands on a device, with a poisoned output and workspace.
#[derive(Debug)]
pub struct Staged<'a> {
    case: &'a Case,
    x: Guarded,
    x_scales: Guarded,
    c: Option<Guarded>,
    table: Guarded,
    y: Guarded,
    workspace: Guarded,
}

impl<'a> Staged<'a> {
    /// Uploads the operands on the device's default stream.
    pub fn new(
        device: &Device,
        case: &'a Case,
        placement: Placement,
        workspace_bytes: usize,
    ) -> Result<Self> {
        let matrix = |tensor: &lowbit_formats::cases::Tensor| {
            Guarded::new(
                device,
                tensor.as_matrix().dtype(),
                tensor.as_matrix().shape(),
                placement,
                tensor.as_bytes(),
            )
        };
        Ok(Self {
            case,
            x: matrix(&case.x)?,
            x_scales: Guarded::vector(device, &case.x_scales)?,
            c: case.c.as_ref().map(matrix).transpose()?,
            table: Guarded::vector(device, &case.routing)?,
            y: Guarded::new(device, case.spec.y, case.output_shape(), placement, &[])?,
            workspace: Guarded::workspace(device, workspace_bytes)?,
        })
    }

    /// The launch of these operands.
    pub fn launch(&self, stream: RawStream) -> Launch {
        let operation = self.case.operation();
        let (scales, table) = (self.x_scales.operand().address, self.table.operand().address);
        let launch = Launch {
            x_scales: match operation.x_scales {
                XScales::None => ScalesAt::None,
                XScales::Tensor(_) => ScalesAt::Tensor(scales),
                XScales::Token(_) => ScalesAt::Token(scales),
                XScales::Block(_) => ScalesAt::Block(scales),
            },
            c: self.c.as_ref().map(Guarded::operand),
            routing: operation.routing.map(|routing| match routing {
                op::Routing::PrefixSums(_) => Routing::PrefixSums(table),
                op::Routing::Counts { .. } => Routing::Counts(table),
            }),
            ..Launch::new(self.case.output_shape()[0], self.x.operand(), self.y.operand(), stream)
        };
        launch.workspace(self.workspace.operand().address, self.workspace.row_bytes())
    }

    /// Waits for the default stream, and gives y's bytes with no gaps, if nothing else was written.
    pub fn output(&self) -> Result<Vec<u8>, Failure> {
        let case = self.case;
        self.workspace.read("the workspace")?;
        let inputs = [
            ("x", Some(&self.x), case.x.as_bytes()),
            ("x's scales", Some(&self.x_scales), bytemuck::cast_slice(&case.x_scales)),
            ("the routing table", Some(&self.table), bytemuck::cast_slice(&case.routing)),
            ("c", self.c.as_ref(), case.c.as_ref().map_or(&[], |c| c.as_bytes())),
        ];
        for (name, input, original) in inputs {
            input.map_or(Ok(()), |input| input.check_unchanged(name, original))?;
        }

        let y = self.y.read("y")?;
        if let Some(routing) = case.operation().routing {
            let routed = routing.rows(case.weights.len(), case.output_shape()[0]).map_err(Error::from)?;
            for (row, bytes) in y.chunks(self.y.row_bytes()).enumerate() {
                if !routed.iter().any(|rows| rows.contains(&row)) && bytes.iter().any(|&byte| byte != POISON)
                {
                    return Err(Failure::StrayWrite(format!(
                        "row {row} of y belongs to no expert, but was written"
                    )));
                }
            }
        }
        Ok(y)
    }

    /// Holds [`Self::output`] against `expected`.
    pub fn check(&self, expected: &Expected) -> Result<Comparison, Failure> {
        let (y, shape) = (self.output()?, self.case.output_shape());
        let y = Matrix::from_bytes(self.case.spec.y, &y, shape, shape[1]).map_err(Error::from)?;
        Ok(expected.check_matrix(y).map_err(Box::new)?)
    }
}
