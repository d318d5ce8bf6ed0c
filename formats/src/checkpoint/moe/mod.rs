//! Reads a mixture of experts: its router and shared expert at once, and each routed expert when it is asked for.

mod family;

use std::collections::BTreeSet;

use self::family::{Family, SharedNames};
pub(super) use self::family::{GPT_OSS_ALPHA, GPT_OSS_LIMIT};
use super::config::CONFIG_FILE;
use super::error::{CheckpointError, CheckpointErrorKind, Result, suggest};
use super::folder::Folder;
use super::layer::{Layer, last_part};
use super::slices::{Part, StoredExperts};
use super::{StoredTensor, blocks_among, read};
use crate::moe::{Expert, MoeWeights, Router, SharedExpert};
use crate::{PlainWeights, Slice, Weights};

/// Gate, up and down.
type Projections = [&'static str; 3];
pub(super) const USUAL_PROJECTIONS: Projections = ["gate_proj", "up_proj", "down_proj"];
const MIXTRAL_PROJECTIONS: Projections = ["w1", "w3", "w2"];

/// A router's matrix and bias, and what calibration leaves beside a matrix that it did not quantise.
const ROUTER_PARTS: [&str; 6] = ["weight", "bias", "weight_shape", "input_scale", "_amax", "_extra_state"];

impl Folder {
    /// The shared expert goes with expert 0, so it is left out unless that is `first`.
    pub fn moe(&self, name: &str, first: usize) -> Result<MoeWeights<'_>> {
        let experts = format!("{name}.experts.");
        if self.shards.under(&experts).next().is_none() && self.stacks.names_under(&experts).next().is_none()
        {
            return Err(self.no_such_block(name));
        }
        let family = Family::of(&self.config)?;
        let is_mixtral = self.has_layer(&format!("{experts}0.{}", MIXTRAL_PROJECTIONS[0]));
        let projections = if is_mixtral { MIXTRAL_PROJECTIONS } else { USUAL_PROJECTIONS };
        let block = Block { model: self, name: name.to_owned(), projections };

        // The router comes first, since its rows bound the number of experts to look for.
        let router = block.router(&family)?;
        block.check_tensors(&family)?;
        let shared = family.shared.filter(|_| first == 0).map(|names| block.shared(names)).transpose()?;
        block
            .lazy(family.experts, first)?
            .with_router(router)
            .and_then(|weights| weights.with_gating(family.gating))
            .and_then(|weights| shared.into_iter().try_fold(weights, MoeWeights::with_shared))
            .map_err(|error| block.refused("", error))
    }

    fn has_layer(&self, name: &str) -> bool {
        Layer::find(&self.shards, name).is_some() || self.stacks.layer(&self.shards, name).is_some()
    }

    fn no_such_block(&self, name: &str) -> CheckpointError {
        let advice = suggest(name, blocks_among(self.layer_names()).into_iter());
        let cause = match self.has_layer(&format!("{name}.{}", USUAL_PROJECTIONS[2])) {
            true => format!(
                "`{name}` is a dense MLP, whose layers are read one by one; of expert blocks, {advice}"
            ),
            false => format!("no expert block is named `{name}`; {advice}"),
        };
        CheckpointError::not_found(&self.path, cause)
    }
}

/// One block of a model. Its methods take names within it.
#[derive(Clone)]
struct Block<'a> {
    model: &'a Folder,
    name: String,
    projections: Projections,
}

impl StoredExperts for Block<'_> {
    fn part(&self, id: usize, projection: usize, wanted: Option<&Slice>) -> Result<Part> {
        self.model.part(&self.full(&format!("experts.{id}.{}", self.projections[projection])), wanted)
    }

    fn blame(&self, id: Option<usize>, error: crate::Error) -> CheckpointError {
        self.refused(&id.map_or(String::new(), |id| format!("experts.{id}")), error)
    }
}

impl Block<'_> {
    fn full(&self, part: &str) -> String {
        format!("{}.{part}", self.name)
    }

    /// Blames a part, or with an empty name the block, for what the logical weights refuse.
    fn refused(&self, part: &str, error: crate::Error) -> CheckpointError {
        let context = format!("`{}`: ", self.full(part).trim_end_matches('.'));
        CheckpointError::from_weights(CheckpointErrorKind::Malformed, &self.model.path, &context, error)
    }

    fn unquantised(&self, part: &str) -> Result<PlainWeights> {
        let name = self.full(part);
        match self.model.linear(&name)? {
            Weights::Plain(weights) => Ok(weights),
            other => Err(self.model.layer(&name)?.matrix.unsupported(format_args!(
                "it is {}, but lowbit routes only by unquantised weights",
                other.format_name()
            ))),
        }
    }

    fn router(&self, family: &Family) -> Result<Router> {
        let weights = self.unquantised(family.router)?;
        let (rows, experts) = (weights.shape()[0], family.experts);
        if rows != experts {
            let cause =
                format_args!("it has {rows} rows, but {CONFIG_FILE} says that there are {experts} experts");
            return Err(self.model.layer(&self.full(family.router))?.matrix.malformed(cause));
        }
        let mut selection = family.selection.clone();
        if let Some(part) = family.correction {
            let stored = self.model.tensor(&self.full(part))?;
            selection.correction = Some(stored.shaped(&[experts], "the number of experts")?.finite()?);
        }
        Router::new(weights, selection).map_err(|error| self.refused(family.router, error))
    }

    fn mlp(&self, part: &str) -> Result<Expert> {
        let layer =
            |which: usize| self.model.linear(&self.full(&format!("{part}.{}", self.projections[which])));
        Expert::new(layer(0)?, layer(1)?, layer(2)?).map_err(|error| self.refused(part, error))
    }

    fn shared(&self, names: SharedNames) -> Result<SharedExpert> {
        let expert = self.mlp(names.expert)?;
        let Some(gate) = names.gate else { return Ok(SharedExpert::new(expert)) };
        SharedExpert::gated(expert, self.unquantised(gate)?).map_err(|error| self.refused(gate, error))
    }

    /// Checks, by names alone, that every layer is there and that the block holds nothing else.
    fn check_tensors(&self, family: &Family) -> Result<()> {
        let Folder { shards, .. } = self.model;
        let one_too_many = self.full(&format!("experts.{}.{}", family.experts, self.projections[0]));
        if self.model.has_layer(&one_too_many) {
            let cause = format_args!("it holds an expert beyond the {} that the router has", family.experts);
            return Err(self.model.layer(&one_too_many)?.matrix.malformed(cause));
        }
        let mut applied = BTreeSet::new();
        let routed = (0..family.experts).map(|id| format!("experts.{id}"));
        for mlp in
            routed.chain(family.shared.map(|names| names.expert.to_owned())).map(|part| self.full(&part))
        {
            for projection in self.projections {
                applied
                    .extend(self.model.layer(&format!("{mlp}.{projection}"))?.tensors().map(|own| own.name));
            }
            applied.extend(read::activation_scales(shards, &mlp).map(|scales| scales.name));
        }
        for router in [family.router].into_iter().chain(family.shared.and_then(|names| names.gate)) {
            let names =
                self.model.layer(&self.full(router))?.tensors().map(|own| own.name).collect::<Vec<_>>();
            applied.extend(names.into_iter().filter(|name| ROUTER_PARTS.contains(&last_part(name))));
        }
        applied.extend(family.correction.and_then(|part| Some(shards.get(&self.full(part))?.name)));

        let is_unapplied = |tensor: &StoredTensor| !tensor.bytes.is_empty() && !applied.contains(tensor.name);
        match shards.under(&self.full("")).find(is_unapplied) {
            Some(tensor) => Err(tensor.unsupported(format_args!(
                "it could change the result of `{}`, and this model's routing scheme does not apply it",
                self.name
            ))),
            None => Ok(()),
        }
    }
}
