//! A layer's engine, and any other that takes its long prompts.

use std::sync::Arc;

use lowbit_formats::op::RmsNorm;

use crate::backend::Engine;
use crate::error::Result;

#[derive(Clone)]
pub struct Engines {
    own: Arc<dyn Engine>,
    /// The fewest tokens that get FP8 x, and what runs them.
    prompts: Option<(usize, Arc<dyn Engine>)>,
    /// That of both.
    norm: Option<RmsNorm>,
}

impl Engines {
    pub fn new(own: Box<dyn Engine>) -> Self {
        Self { own: own.into(), prompts: None, norm: None }
    }

    pub fn with_norm(&self, norm: &RmsNorm) -> Result<Self> {
        let normed = |engine: &dyn Engine| engine.with_norm(norm).map(Arc::from);
        let prompts =
            self.prompts.as_ref().map(|(tokens, engine)| normed(&**engine).map(|engine| (*tokens, engine)));
        Ok(Self { own: normed(&*self.own)?, prompts: prompts.transpose()?, norm: Some(norm.clone()) })
    }

    pub fn with_fp8_from(&self, tokens: usize) -> Result<Self> {
        let engine =
            self.norm.iter().try_fold(self.own.with_fp8_x()?, |engine, norm| engine.with_norm(norm))?;
        Ok(Self { prompts: Some((tokens.max(1), engine.into())), ..self.clone() })
    }

    /// The one that takes x as the weights say.
    pub fn own(&self) -> &dyn Engine {
        &*self.own
    }

    /// The one that runs `m` tokens.
    pub fn of(&self, m: usize) -> &dyn Engine {
        match &self.prompts {
            Some((tokens, engine)) if m >= *tokens => &**engine,
            _ => self.own(),
        }
    }

    /// Whether one runs every M.
    pub fn is_one(&self) -> bool {
        self.prompts.as_ref().is_none_or(|(tokens, _)| *tokens == 1)
    }

    /// Those that run calls of up to `max_m` tokens, each with the most that it gets.
    pub fn up_to(&self, max_m: usize) -> impl Iterator<Item = (&dyn Engine, usize)> {
        let own_most = self.prompts.as_ref().map_or(max_m, |(tokens, _)| max_m.min(tokens - 1));
        let prompts = (own_most < max_m).then(|| (self.of(max_m), max_m));
        (own_most > 0).then(|| (self.own(), own_most)).into_iter().chain(prompts)
    }

    pub fn device_bytes(&self) -> usize {
        self.own.device_bytes() + self.prompts.as_ref().map_or(0, |(_, engine)| engine.device_bytes())
    }
}
