//! Cuts and joins int4 and int8 weights.

use std::ops::Range;

use super::IntWeights;
use crate::Result;
use crate::format::{Codes, Groups, Joining, Reshape, Window, join, join_codes, join_optional};

impl IntWeights {
    /// What slicing a layer of `k` columns would give, from the window's codes and the whole layer's tables, whose
    /// lengths the caller has checked.
    pub(crate) fn in_window(
        window: &Window,
        k: usize,
        codes: Codes,
        groups: Groups,
        scales: Vec<f32>,
        zero_points: Option<Vec<u8>>,
    ) -> Result<Self> {
        if window.shape() == [window.n, k] {
            return zero_points
                .into_iter()
                .try_fold(Self::new(codes, groups, scales)?, Self::with_zero_points);
        }
        let (groups, kept) = cut_groups(&groups.validated(k)?, k, &window.columns)?;
        let part = Self::new(codes, groups, window.pick(&scales, &kept)?)?;
        // The whole layer decides whether it is symmetric, so that all ranks run one kernel.
        let points = zero_points.filter(|points| points.iter().any(|&point| point != part.middle_code()));
        Ok(Self { zero_points: points.map(|points| window.pick(&points, &kept)).transpose()?, ..part })
    }
}

/// The groups of some of `k` columns, and which of the whole's they are. One stays however few of its columns do.
fn cut_groups(groups: &Groups, k: usize, columns: &Range<usize>) -> Result<(Groups, Vec<usize>)> {
    let mut kept: Vec<usize> = columns.clone().map(|column| groups.of(column)).collect();
    kept.sort_unstable();
    kept.dedup();
    if columns.len() == k {
        // Empty groups stay too, so that slices along N still fuse with the layers that the whole would.
        kept = (0..groups.count(k)).collect();
    }
    let index = columns.clone().map(|column| kept.partition_point(|&group| group < groups.of(column)) as u32);
    Ok((Groups::Indexed { count: kept.len(), index: index.collect() }.validated(columns.len())?, kept))
}

impl Reshape for IntWeights {
    fn k_unit(&self) -> usize {
        1
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        let columns = &window.columns;
        let (groups, kept) = cut_groups(&self.groups, self.shape()[1], columns)?;
        Ok(Self {
            codes: window.codes(&self.codes, columns)?,
            groups,
            scales: window.pick(&self.scales, &kept)?,
            zero_points: self.zero_points().map(|points| window.pick(points, &kept)).transpose()?,
            zeros: self.zeros().map(|zeros| window.pick(zeros, &kept)).transpose()?,
            act_scale: self.act_scale().map(|factors| factors[columns.clone()].to_vec()),
            bias: None,
        })
    }

    fn difference(&self, other: &Self, joining: Joining) -> Option<String> {
        if self.groups != other.groups {
            return Some(match joining {
                Joining::Fused => "their groups or act-order differ".into(),
                Joining::OneLaunch => "their groups differ".into(),
            });
        }
        (self.act_scale != other.act_scale).then(|| "their act_scale differs".into())
    }

    fn fuse(_: [usize; 2], parts: &[&Self]) -> Result<Self> {
        let first = parts[0];
        let zero_points = parts.iter().map(|part| (part.zero_points(), part.scales.len()));
        Ok(Self {
            codes: join_codes(parts, |part| &part.codes)?,
            groups: first.groups.clone(),
            scales: join(parts, |part| &part.scales)?,
            zero_points: join_optional(zero_points, first.middle_code())?,
            zeros: join_optional(parts.iter().map(|part| (part.zeros(), part.scales.len())), 0.0)?,
            act_scale: first.act_scale.clone(),
            bias: None,
        })
    }
}
