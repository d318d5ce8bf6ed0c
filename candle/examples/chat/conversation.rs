//! Takes turns with the model.

use std::fmt;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use candle_nn::sampling::gumbel_softmax;

use crate::model::Model;
use crate::vocabulary::{Message, Vocabulary};

pub struct Sampling {
    pub temperature: f64,
    pub max_tokens: usize,
}

pub struct Conversation {
    model: Model,
    vocabulary: Vocabulary,
    sampling: Sampling,
    messages: Vec<Message>,
}

/// The tokens that ran, and their time.
pub struct Speed {
    prompt: (usize, Duration),
    /// Those after the first, which the prompt's own step gives.
    answer: (usize, Duration),
}

impl Conversation {
    pub fn new(model: Model, vocabulary: Vocabulary, sampling: Sampling) -> Self {
        Self { model, vocabulary, sampling, messages: Vec::new() }
    }

    /// Writes the answer as it comes.
    pub fn answer(&mut self, message: &str, out: &mut impl Write) -> Result<Speed> {
        let Self { model, vocabulary, sampling, messages } = self;
        messages.push(Message { role: "user", content: message.to_owned() });
        let mut tokens = vocabulary.encode(messages)?;
        let (start, unseen) = (tokens.len(), tokens.len() - model.cached(&tokens));
        let limit = model.context().min(start.saturating_add(sampling.max_tokens));
        // Reading the token waits for the device, so the times are whole.
        let mut next = |tokens: &[u32]| {
            anyhow::Ok(
                gumbel_softmax(&model.next_logits(tokens)?, sampling.temperature, 0)?.to_scalar::<u32>()?,
            )
        };

        let started = Instant::now();
        let mut token = next(&tokens)?;
        let prompt = (unseen, started.elapsed());

        let (started, mut steps) = (Instant::now(), 0);
        let (mut decoder, mut content) = (vocabulary.tokenizer.decode_stream(false), String::new());
        while !vocabulary.ends.contains(&token) {
            tokens.push(token);
            if let Some(text) = decoder.step(token).map_err(Error::from_boxed)? {
                out.write_all(text.as_bytes())?;
                out.flush()?;
                content += &text;
            }
            if tokens.len() >= limit {
                break;
            }
            token = next(&tokens)?;
            steps += 1;
        }
        let answer = (steps, started.elapsed());
        writeln!(out)?;
        messages.push(Message { role: "assistant", content });
        Ok(Speed { prompt, answer })
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = |(tokens, time): (usize, Duration)| {
            format!("{tokens} tokens at {:.1} tokens/s", tokens as f64 / time.as_secs_f64())
        };
        write!(f, "prompt: {}", rate(self.prompt))?;
        if self.answer.0 > 0 {
            write!(f, "; answer: {}", rate(self.answer))?;
        }
        Ok(())
    }
}
