//! Blocks that are made of other blocks' experts.

use std::sync::Arc;

use super::{Expert, Layers, MoeWeights, SharedExpert, check_expert_count, in_memory};
use crate::quantize::{Scheme, quantize, quantize_if_plain, quantize_slice};
use crate::{Error, Result, Slice, Weights};

impl MoeWeights<'_> {
    /// The block with each expert's plain layers [quantised](quantize) as it is read, the shared one's too. Layers that
    /// are quantised already stay as they are, and so does the router.
    pub fn quantized(&self, scheme: Scheme, group_size: Option<usize>) -> Result<Self> {
        let layer = move |weights: &Weights| {
            let Weights::Plain(plain) = weights else { return weights.try_clone() };
            quantize(plain, scheme, group_size)
        };
        let expert = move |of: &Expert| Expert::new(layer(&of.gate)?, layer(&of.up)?, layer(&of.down)?);
        let shared = |of: &SharedExpert| -> Result<_> {
            Ok(Arc::new(SharedExpert { expert: expert(&of.expert)?, gate: of.gate.clone() }))
        };
        let plain = Arc::clone(&self.source);
        let source = Arc::new(move |id| expert(&*plain(id)?).map(Arc::new));
        let layers = self.layers.clone().map(|read| -> Layers {
            Arc::new(move |id, projection, wanted| match wanted {
                Some(slice) => quantize_slice(|part| read(id, projection, part), slice, scheme, group_size),
                None => quantize_if_plain(read(id, projection, None)?, scheme, group_size),
            })
        });
        let block =
            Self { shared: self.shared_expert().map(shared).transpose()?, source, layers, ..self.clone() };
        // A group size that the scheme lacks should fail here, and not halfway through loading.
        match &block.layers {
            Some(read) => read(block.held.start, 2, Some(&Slice::N(0..1))).map(drop)?,
            None => block.expert(block.held.start).map(drop)?,
        }
        Ok(block)
    }

    /// The experts from `first_id` on, of a block with this E, H and I.
    pub(crate) fn part_in_memory(
        [count, hidden, width]: [usize; 3],
        first_id: usize,
        experts: Vec<Expert>,
    ) -> Result<MoeWeights<'static>> {
        check_expert_count(count)?;
        let held = first_id..first_id.saturating_add(experts.len());
        if held.is_empty() || held.end > count {
            return Err(Error::Invalid(format!("{held:?} is no part of a block of {count} experts")));
        }
        held.clone().zip(&experts).try_for_each(|(id, expert)| expert.check_sizes(id, [hidden, width]))?;
        let source = in_memory(experts.into_iter().map(Arc::new).collect(), first_id);
        Ok(MoeWeights { held, ..MoeWeights::over(count, [hidden, width], source) })
    }
}
