//! Cuts a block for several devices. The parts' outputs add up to the whole's.

use std::ops::Range;
use std::sync::Arc;

use super::{Expert, MoeWeights, SharedExpert, Source};
use crate::{Error, Result, Slice, Weights};

impl MoeWeights<'_> {
    /// The experts with these ids, for expert parallelism. They keep their ids, and the router stays whole.
    ///
    /// The part that has the block's first expert also has the shared expert.
    pub fn slice_experts(&self, ids: Range<usize>) -> Result<Self> {
        check_part("the block's experts", &ids, &self.held)?;
        let shared = self.shared.clone().filter(|_| ids.start == self.held.start);
        Ok(Self { held: ids, shared, ..self.clone() })
    }

    /// These columns of every expert's inner width, for tensor parallelism. The slice from 0 keeps down's bias, and
    /// cuts must suit down as in [`Weights::slice_k`].
    ///
    /// A block from a checkpoint reads only that slice of each routed expert. The shared expert is cut in proportion,
    /// at places that its own format allows.
    pub fn slice_width(&self, columns: Range<usize>) -> Result<Self> {
        check_part("the inner width", &columns, &(0..self.width))?;
        let shared = match &self.shared {
            Some(shared) => shared.in_proportion(&columns, self.width)?.map(Arc::new),
            None => None,
        };
        let width = columns.len();
        let source: Source = match self.layers.clone() {
            Some(read) => {
                let (rows, columns) = (Slice::N(columns.clone()), Slice::K(columns));
                Arc::new(move |id| {
                    let down = read(id, 2, Some(&columns))?;
                    Expert::new(read(id, 0, Some(&rows))?, read(id, 1, Some(&rows))?, down).map(Arc::new)
                })
            }
            None => {
                let whole = Arc::clone(&self.source);
                Arc::new(move |id| whole(id)?.cut(columns.clone()).map(Arc::new))
            }
        };
        let part = Self { width, shared, source, layers: None, ..self.clone() };
        // A cut that the format forbids should fail here, and not halfway through loading.
        part.expert(part.held.start)?;
        Ok(part)
    }

    /// [`slice_width`](Self::slice_width) at a multiple of this leaves the first held expert's groups of scales whole.
    pub fn width_multiple(&self) -> Result<usize> {
        Ok(match &self.layers {
            Some(read) => read(self.held.start, 2, Some(&Slice::N(0..1)))?.k_multiple(),
            None => self.expert(self.held.start)?.down.k_multiple(),
        })
    }
}

impl Expert {
    fn cut(&self, columns: Range<usize>) -> Result<Self> {
        let down = self.down.slice_k(columns.clone())?;
        Ok(Self { gate: self.gate.slice_n(columns.clone())?, up: self.up.slice_n(columns)?, down })
    }
}

impl SharedExpert {
    /// Its share for `columns` of `routed_width`, if that is not empty. Neighbours round a cut alike, so each of its
    /// columns goes to exactly one of them.
    fn in_proportion(&self, columns: &Range<usize>, routed_width: usize) -> Result<Option<Self>> {
        let (width, unit) = (self.expert.width(), self.expert.down.inner().k_unit());
        let own =
            |cut: usize| if cut == routed_width { width } else { cut * width / routed_width / unit * unit };
        let share = own(columns.start)..own(columns.end);
        if share.is_empty() {
            return Ok(None);
        }
        let gate = self.gate.as_ref().map(Weights::try_clone).transpose()?;
        Ok(Some(Self { expert: self.expert.cut(share)?, gate }))
    }
}

fn check_part(what: &str, part: &Range<usize>, whole: &Range<usize>) -> Result<()> {
    if whole.start <= part.start && part.start < part.end && part.end <= whole.end {
        return Ok(());
    }
    Err(Error::Invalid(format!("{part:?} is no slice of {what}; give a non-empty range within {whole:?}")))
}
