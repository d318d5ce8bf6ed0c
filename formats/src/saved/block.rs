//! An expert block: its header, any router, any shared expert, and then the experts that it holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BLOCK_TAG, Reader, Writer, damaged};
use crate::moe::{Expert, Gating, MoeWeights, Router, Scoring, Selection, SharedExpert};
use crate::op::Activation;
use crate::{PlainWeights, Result, Weights};

/// These names, and those of the types below, are in saved files.
#[derive(Serialize, Deserialize)]
struct Header {
    sizes: [usize; 3],
    held: Range<usize>,
    #[serde(with = "SavedGating")]
    gating: Gating,
    selection: Option<Routing>,
    shared: Option<Shared>,
}

#[derive(Serialize, Deserialize)]
struct Routing(#[serde(with = "SavedSelection")] Selection);

#[derive(Serialize, Deserialize)]
struct Shared {
    gated: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Selection")]
struct SavedSelection {
    top_k: usize,
    #[serde(with = "SavedScoring")]
    scoring: Scoring,
    normalize: bool,
    scale: f32,
    correction: Option<Vec<f32>>,
    groups: usize,
    kept_groups: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Scoring")]
enum SavedScoring {
    Softmax,
    Sigmoid,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Gating")]
enum SavedGating {
    Activated(#[serde(with = "SavedActivation")] Activation),
    Clamped { limit: f32, alpha: f32 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Activation")]
enum SavedActivation {
    Identity,
    Relu,
    Gelu,
    Silu,
    ReluSquared,
}

impl MoeWeights<'_> {
    /// The whole block, or this part of one, for [`MoeWeights::from_bytes`]. It reads every expert that it holds.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut writer = Writer(BLOCK_TAG.to_vec());
        writer.settings(&Header {
            sizes: [self.expert_count(), self.hidden_size(), self.width()],
            held: self.held_experts(),
            gating: self.gating(),
            selection: self.router().map(|router| Routing(router.selection().clone())),
            shared: self.shared_expert().map(|shared| Shared { gated: shared.gate().is_some() }),
        })?;
        self.router().map_or(Ok(()), |router| writer.layer(router.weights()))?;
        if let Some(shared) = self.shared_expert() {
            writer.expert(shared.expert())?;
            shared.gate().map_or(Ok(()), |gate| writer.layer(gate))?;
        }
        self.held_experts().try_for_each(|id| writer.expert(&*self.expert(id)?)).map(|()| writer.0)
    }

    /// Reads what [`MoeWeights::to_bytes`] gave, into memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<MoeWeights<'static>> {
        Reader::whole(bytes, BLOCK_TAG, Reader::block)
    }
}

impl Writer {
    fn expert(&mut self, expert: &Expert) -> Result<()> {
        [expert.gate(), expert.up(), expert.down()].into_iter().try_for_each(|layer| self.layer(layer))
    }
}

impl Reader<'_> {
    fn block(&mut self) -> Result<MoeWeights<'static>> {
        let Header { sizes, held, gating, selection, shared } = self.settings()?;
        let router = selection.map(|Routing(selection)| Router::new(self.plain()?, selection)).transpose()?;
        let shared = shared.map(|Shared { gated }| self.shared(gated)).transpose()?;
        // The bytes bound this loop, whatever the header claims.
        let experts = held.clone().map(|_| self.expert()).collect::<Result<_>>()?;
        let block = MoeWeights::part_in_memory(sizes, held.start, experts)?.with_gating(gating)?;
        let block = router.into_iter().try_fold(block, MoeWeights::with_router)?;
        shared.into_iter().try_fold(block, MoeWeights::with_shared)
    }

    fn expert(&mut self) -> Result<Expert> {
        Expert::new(self.layer()?, self.layer()?, self.layer()?)
    }

    fn shared(&mut self, gated: bool) -> Result<SharedExpert> {
        let expert = self.expert()?;
        if gated { SharedExpert::gated(expert, self.plain()?) } else { Ok(SharedExpert::new(expert)) }
    }

    fn plain(&mut self) -> Result<PlainWeights> {
        let Weights::Plain(plain) = self.layer()? else { return Err(damaged("a router is quantised")) };
        Ok(plain)
    }
}
