//! Arranges K so that each group of the kernel lies within one logical group.

use lowbit_kernels::layout::{Accumulator, Format, Record};

use crate::limits::{MAX_K, check_range};
use crate::{Groups, Result};

/// In a gather, a column that reads as zero.
pub const PADDING: u32 = u32::MAX;

/// The kernels' group sizes, cheapest first.
const GROUP_SIZES: [usize; 3] = [128, 64, 32];
/// About what a group's scale and zero cost a row.
const RECORD_BITS: usize = 32;

pub(super) struct Columns {
    pub count: usize,
    pub group_shift: u32,
    /// The logical group of each of the kernel's groups.
    pub groups: Vec<usize>,
    pub gather: Option<Vec<u32>>,
}

impl Columns {
    pub fn of(k: usize, groups: &Groups, format: Format) -> Result<Self> {
        match *groups {
            Groups::PerChannel => {
                Ok(Self { count: k, group_shift: Record::PER_CHANNEL, groups: vec![0], gather: None })
            }
            Groups::Size(size)
                if let Some(&part) = GROUP_SIZES.iter().find(|&&part| size.is_multiple_of(part)) =>
            {
                Ok(Self::in_order(k, size, part))
            }
            Groups::Size(_) | Groups::Indexed { .. } => Self::gathered(k, groups, format),
        }
    }

    fn in_order(k: usize, size: usize, part: usize) -> Self {
        let groups = (0..k).step_by(part).map(|column| column / size).collect();
        Self { count: k, group_shift: part.ilog2(), groups, gather: None }
    }

    /// Sorts columns by group, and pads each group to the kernel's size that wastes least.
    fn gathered(k: usize, logical: &Groups, format: Format) -> Result<Self> {
        let bits = format.coding.bits as usize;
        // A short accumulator's sums are scaled once in a step.
        let least = if format.accumulator == Accumulator::Short { format.step_k() as usize } else { 0 };
        let members = logical.members(k);
        let parts = |size: usize| members.iter().map(|columns| columns.len().div_ceil(size)).sum::<usize>();
        let cost = |size: usize| parts(size) * (size * bits + RECORD_BITS);
        let sizes = GROUP_SIZES.into_iter().filter(|&size| size >= least);
        let size = sizes.fold(GROUP_SIZES[0], |a, b| if cost(b) < cost(a) { b } else { a });
        let count = parts(size) * size;
        check_range("K, once each group is padded to a multiple of 32,", count as u64, 1, MAX_K as u64)?;

        let (mut gather, mut groups) = (Vec::with_capacity(count), Vec::new());
        for (group, columns) in members.iter().enumerate() {
            gather.extend(columns.iter().map(|&column| column as u32));
            gather.resize(gather.len().next_multiple_of(size), PADDING);
            groups.resize(gather.len() / size, group);
        }
        Ok(Self { count, group_shift: size.ilog2(), groups, gather: Some(gather) })
    }

    /// One value for each logical column, in packed order.
    pub fn arrange(&self, values: &[f32]) -> Vec<f32> {
        match &self.gather {
            Some(gather) => {
                gather.iter().map(|&column| values.get(column as usize).copied().unwrap_or(0.0)).collect()
            }
            None => values.to_vec(),
        }
    }
}
