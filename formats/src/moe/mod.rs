//! The logical weights of a mixture of experts: what the block means, apart from any file or kernel.
//!
//! ```text
//! y    = sum_i w_i E_i(x) + shared(x)      over the experts that the router, or the caller, chooses
//! E(x) = down(gating(gate x, up x))
//! ```
//!
//! A call of a block is a [`MoeOperation`](crate::op::MoeOperation).

mod expert;
mod parts;
mod remade;
mod router;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use expert::{Expert, Gating, SharedExpert};
pub use router::{Router, Scoring, Selection};

use crate::limits::{MAX_EXPERTS, check_range, check_shape};
use crate::{Error, Result, Slice, Weights};

/// Gives an expert by its id.
type Source<'a> = Arc<dyn Fn(usize) -> Result<Arc<Expert>> + Send + Sync + 'a>;

/// Reads all or a slice of one layer, by its expert's id and its place among gate, up and down.
type Layers<'a> = Arc<dyn Fn(usize, usize, Option<&Slice>) -> Result<Weights> + Send + Sync + 'a>;

/// An expert block, or one rank's part of it. Clones share their weights.
///
/// Routed experts have one shape. Each has its own formats, groups and scales.
#[derive(Clone)]
pub struct MoeWeights<'a> {
    pub(crate) expert_count: usize,
    pub(crate) hidden: usize,
    pub(crate) width: usize,
    pub(crate) held: Range<usize>,
    pub(crate) router: Option<Arc<Router>>,
    pub(crate) shared: Option<Arc<SharedExpert>>,
    pub(crate) gating: Gating,
    source: Source<'a>,
    /// The same experts, where a slice of one can be had without the rest.
    layers: Option<Layers<'a>>,
}

impl<'a> MoeWeights<'a> {
    /// A block of experts in memory, with SwiGLU. Until it has a router, each call must bring its own choices.
    pub fn new(experts: Vec<Expert>) -> Result<Self> {
        check_expert_count(experts.len())?;
        let sizes = [experts[0].hidden_size(), experts[0].width()];
        experts.iter().enumerate().try_for_each(|(id, expert)| expert.check_sizes(id, sizes))?;
        let count = experts.len();
        Ok(Self::over(count, sizes, in_memory(experts.into_iter().map(Arc::new).collect(), 0)))
    }

    /// As [`new`](Self::new), for E experts of hidden size H and inner width I that `read` gives by their ids. It is
    /// called each time that one is needed, and the block keeps none.
    pub fn lazy(
        [count, hidden, width]: [usize; 3],
        read: impl Fn(usize) -> Result<Expert> + Send + Sync + 'a,
    ) -> Result<Self> {
        check_expert_count(count)?;
        check_shape(width, hidden)?;
        check_shape(hidden, width)?;
        let checked = move |id| {
            let expert = read(id)?;
            expert.check_sizes(id, [hidden, width])?;
            Ok(Arc::new(expert))
        };
        Ok(Self::over(count, [hidden, width], Arc::new(checked)))
    }

    /// As [`lazy`](Self::lazy), from [`Layers`] of the right shapes.
    pub(crate) fn by_layer(
        sizes: [usize; 3],
        read: impl Fn(usize, usize, Option<&Slice>) -> Result<Weights> + Send + Sync + 'a,
    ) -> Result<Self> {
        let read: Layers = Arc::new(read);
        let layers = Some(Arc::clone(&read));
        let whole = move |id| Expert::new(read(id, 0, None)?, read(id, 1, None)?, read(id, 2, None)?);
        Ok(Self { layers, ..Self::lazy(sizes, whole)? })
    }

    fn over(expert_count: usize, [hidden, width]: [usize; 2], source: Source<'a>) -> Self {
        let held = 0..expert_count;
        Self {
            expert_count,
            hidden,
            width,
            held,
            router: None,
            shared: None,
            gating: Gating::SWIGLU,
            source,
            layers: None,
        }
    }

    /// Sets the router, which must be `[E, H]`.
    pub fn with_router(self, router: Router) -> Result<Self> {
        let (actual, needed) = (router.logits.shape(), [self.expert_count, self.hidden]);
        if actual != needed {
            return Err(Error::Invalid(format!(
                "the router has the shape {actual:?}, but must be {needed:?}: the number of experts, and their \
                 hidden size"
            )));
        }
        Ok(Self { router: Some(Arc::new(router)), ..self })
    }

    /// Sets the expert that every token takes. Its inner width and its formats are its own.
    pub fn with_shared(self, shared: SharedExpert) -> Result<Self> {
        if shared.expert.hidden_size() != self.hidden {
            return Err(Error::Invalid(format!(
                "the shared expert has a hidden size of {}, but the routed experts have {}",
                shared.expert.hidden_size(),
                self.hidden
            )));
        }
        Ok(Self { shared: Some(Arc::new(shared)), ..self })
    }

    /// Sets how every expert, the shared one too, joins gate and up.
    pub fn with_gating(self, gating: Gating) -> Result<Self> {
        Ok(Self { gating: gating.validated()?, ..self })
    }

    /// E, the experts that ids number. A part may [hold](Self::held_experts) fewer.
    pub fn expert_count(&self) -> usize {
        self.expert_count
    }

    /// H, the columns of x and y.
    pub fn hidden_size(&self) -> usize {
        self.hidden
    }

    /// I, a routed expert's inner width. For a slice, it is the slice's.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The ids of the experts that are here. A choice of another adds nothing to y.
    pub fn held_experts(&self) -> Range<usize> {
        self.held.clone()
    }

    /// The router. A part has all of it.
    pub fn router(&self) -> Option<&Router> {
        self.router.as_deref()
    }

    /// The shared expert, or this part's share of it.
    pub fn shared_expert(&self) -> Option<&SharedExpert> {
        self.shared.as_deref()
    }

    /// How experts join gate and up.
    pub fn gating(&self) -> Gating {
        self.gating
    }

    /// One of the [held](Self::held_experts) experts. A lazy block reads it now, and dropping it frees its memory.
    pub fn expert(&self, id: usize) -> Result<Arc<Expert>> {
        if !self.held.contains(&id) {
            return Err(Error::Invalid(format!(
                "expert {id} is not in this block, which holds the experts {:?}",
                self.held
            )));
        }
        (self.source)(id)
    }

    /// The same block with its experts in memory, so that calls neither read nor slice them again.
    pub fn load(&self) -> Result<MoeWeights<'static>> {
        let experts = self.held_experts().map(|id| self.expert(id)).collect::<Result<_>>()?;
        let Self { expert_count, hidden, width, held, router, shared, gating, .. } = self.clone();
        let source = in_memory(experts, held.start);
        Ok(MoeWeights { expert_count, hidden, width, held, router, shared, gating, source, layers: None })
    }
}

fn in_memory(experts: Vec<Arc<Expert>>, first_id: usize) -> Source<'static> {
    Arc::new(move |id| Ok(Arc::clone(&experts[id - first_id])))
}

fn check_expert_count(count: usize) -> Result<()> {
    check_range("the number of experts", count as u64, 1, MAX_EXPERTS as u64)
}

impl fmt::Debug for MoeWeights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MoeWeights")
            .field("expert_count", &self.expert_count)
            .field("hidden_size", &self.hidden)
            .field("width", &self.width)
            .field("held_experts", &self.held)
            .field("selection", &self.router().map(Router::selection))
            .field("shared_width", &self.shared_expert().map(|shared| shared.expert.width()))
            .field("gating", &self.gating)
            .finish_non_exhaustive()
    }
}
