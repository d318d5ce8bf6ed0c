//! Cuts and joins int4 and int8 weights.

use super::IntWeights;
use crate::Result;
use crate::format::{Groups, Joining, Reshape, Window, join, join_codes, join_optional};

impl Reshape for IntWeights {
    fn k_unit(&self) -> usize {
        1
    }

    /// Keeps the groups that the columns belong to, however few of a group's columns remain.
    fn slice(&self, window: &Window) -> Result<Self> {
        let columns = &window.columns;
        let group_of = |column| self.groups.of(column);
        let mut kept: Vec<usize> = columns.clone().map(group_of).collect();
        kept.sort_unstable();
        kept.dedup();
        if columns.len() == self.shape()[1] {
            // Empty groups stay too, so that slices along N still fuse with the layers that the whole would.
            kept = (0..self.group_count()).collect();
        }
        let index =
            columns.clone().map(|column| kept.partition_point(|&group| group < group_of(column)) as u32);
        Ok(Self {
            codes: window.codes(&self.codes, columns)?,
            groups: Groups::Indexed { count: kept.len(), index: index.collect() }.validated(columns.len())?,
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
