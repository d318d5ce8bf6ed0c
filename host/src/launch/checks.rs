//! What can be checked of raw operands.

use lowbit_formats::DType;

use crate::backend::{Operand, Region, WORKSPACE_ALIGNMENT};
use crate::error::{Result, ensure};

/// The furthest that a matrix's last row may lie from its first. TMA's strides stop here.
const MAX_SPAN_BYTES: u64 = 1 << 40;

impl Operand {
    /// Refuses a type that is not among `accepted`.
    pub(crate) fn check_type(&self, name: &str, accepted: &[DType], taker: &str) -> Result<()> {
        let list = || accepted.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        ensure!(accepted.contains(&self.dtype), "{name} is {}, but {taker} needs {}", self.dtype, list());
        Ok(())
    }

    /// Checks the address and stride of a matrix with at least one row.
    pub(crate) fn checked(self, name: &str, [rows, columns]: [usize; 2]) -> Result<Self> {
        check_address(name, self.address, self.dtype.size() as u64)?;
        // Frameworks give an axis of one element any stride.
        let stride = if rows == 1 { columns } else { self.stride };
        ensure!(
            stride >= columns,
            "{name} has a row stride of {stride} elements, but its rows have {columns}"
        );
        let span = (stride as u64).saturating_mul((rows * self.dtype.size()) as u64);
        ensure!(
            span < MAX_SPAN_BYTES && self.address.checked_add(span).is_some(),
            "{name}, with {rows} rows {stride} elements apart, spans 2^40 bytes or more; strides count elements"
        );
        Ok(Self { stride, ..self })
    }
}

pub(crate) fn check_address(name: &str, address: u64, alignment: u64) -> Result<()> {
    ensure!(address != 0, "the address of {name} is null");
    ensure!(
        address.is_multiple_of(alignment),
        "{name} is at {address:#x}, but must be at a multiple of {alignment}"
    );
    Ok(())
}

/// Checks the address and the size of a workspace for `m` tokens, if they need one.
pub(crate) fn check_workspace(address: u64, bytes: usize, m: usize, needed: usize) -> Result<()> {
    if needed == 0 {
        return Ok(());
    }
    ensure!(
        bytes >= needed,
        "the workspace has {bytes} bytes, but {m} tokens need {needed}; size it with `workspace_bytes`"
    );
    check_address("the workspace", address, WORKSPACE_ALIGNMENT)
}

/// c may be y, but then in every way.
pub(crate) fn check_in_place(c: Option<Operand>, y: Operand) -> Result<()> {
    ensure!(
        c.is_none_or(|c| c.address != y.address || c == y),
        "c starts where y does, so it must have y's type and stride too"
    );
    Ok(())
}

/// Blocks run in any order, so what one writes must be nothing that another reads.
pub(crate) fn check_outputs_apart(
    y: Region,
    (workspace, workspace_bytes): (u64, usize),
    inputs: &[(&str, Option<Region>)],
) -> Result<()> {
    check_apart("y", y, inputs)?;
    if workspace_bytes > 0 {
        let workspace = Region::dense(workspace, workspace_bytes);
        check_apart("the workspace", workspace, inputs)?;
        check_apart("the workspace", workspace, &[("y", Some(y))])?;
    }
    Ok(())
}

/// Refuses an output that has a byte in common with any of the others.
pub(crate) fn check_apart(name: &str, output: Region, others: &[(&str, Option<Region>)]) -> Result<()> {
    for (other_name, other) in others {
        ensure!(
            other.is_none_or(|other| !output.overlaps(&other)),
            "{name} overlaps {other_name}; lowbit cannot work in place, so give {name} memory of its own"
        );
    }
    Ok(())
}
