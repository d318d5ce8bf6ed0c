//! Times the likely ways to run each layer, on a GPU.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lowbit::backend::Choice;
use lowbit::backend::hopper::Hopper;
use lowbit::gpu::Timer;
use lowbit::harness::{Track, layer_for};
use lowbit::launch::{Launch, Routing, ScalesAt};
use lowbit::tune::shortlist;
use lowbit::{ActivationScaling, Device, Tensor, bf16};
use lowbit_formats::cases::Case;
use lowbit_kernels::catalog::PRODUCTS;
use lowbit_kernels::layout::Quantizer;
use lowbit_kernels::params::Number;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::models::{Form, Layer};
use crate::timings::{StoredTask, Timed};

/// The cost model's favourites that are timed, and the most with those that are there for being different.
const CANDIDATES: [usize; 2] = [26, 36];
/// The same for decode. They are all of its choices, and the best few of the card's own back end.
const DECODE_CANDIDATES: [usize; 2] = [18, 18];
/// The least time that a sample should take, which hides the start of a graph.
const SAMPLE_US: f64 = 250.0;
/// Where a lap of the weights' copies takes longer than this, x and y keep them out of L2 anyway.
const LONGEST_LAP_US: f64 = 800.0;
/// The rest before a sample, over the time of its two replays. With less, the card reaches its power limit, and whichever
/// choices come later seem slower.
const REST: f64 = 2.0;
/// A long product has few likely choices, and times only as many as take this long to launch once, or else the least.
const HEATS_US: f64 = 6000.0;
const LEAST_HEATS: usize = 10;
/// Choices within this factor of the fastest are timed again, with care.
const CONTENDER: f64 = 1.06;
/// The most of those.
const MOST_CONTENDERS: usize = 5;
/// x repeats after this many numbers, which is a prime so that no two rows are alike.
const X_PERIOD: usize = 1_000_003;

pub fn measure(device: &Device, layers: &[Layer]) -> Result<Vec<Timed>> {
    // The driver compiles side by side only what it is given at once.
    let gpu = device.gpu().context("the CPU has no kernels")?;
    let forms = HashSet::<Form>::from_iter(layers.iter().map(|layer| layer.form));
    let formats = forms.into_iter().map(Form::format).collect::<Result<Vec<_>>>()?;
    let products = PRODUCTS.iter().filter(|product| {
        [gpu.target(), gpu.target().base()].contains(&product.target)
            && product.x != Number::F16
            && formats.contains(&product.format)
    });
    gpu.load(&Vec::from_iter(products.map(|product| product.name)))?;

    let rng = &mut SmallRng::seed_from_u64(0);
    let numbers: Vec<bf16> =
        (0..X_PERIOD).map(|_| bf16::from_f32((0..4).map(|_| rng.random_range(-1.0..1.0f32)).sum())).collect();
    let most_elements = layers.iter().map(|layer| most_rows(layer) * layer.spec.shape[2]).max().unwrap_or(0);
    let numbers = numbers.repeat(most_elements.div_ceil(X_PERIOD));
    std::thread::scope(|scope| {
        // The next layer's weights are made while this one is timed.
        let (sender, cases) = mpsc::sync_channel(1);
        scope.spawn(move || layers.iter().try_for_each(|layer| sender.send(case_of(layer)).ok()));
        let mut timings = Vec::new();
        for (layer, case) in layers.iter().zip(cases) {
            let (started, name) =
                (Instant::now(), format!("{}, {}, {:?}", layer.model.name, layer.name, layer.form));
            timings.extend(time_layer(device, layer, &case?, &numbers).with_context(|| name.clone())?);
            eprintln!("{name}: {:.1} s", started.elapsed().as_secs_f64());
        }
        Ok(timings)
    })
}

fn rows(layer: &Layer, tokens: usize) -> usize {
    tokens * layer.experts.map_or(1, |(_, top_k)| top_k)
}

fn most_rows(layer: &Layer) -> usize {
    layer.tokens.iter().map(|&tokens| rows(layer, tokens)).max().unwrap_or(0)
}

/// Only the weights and settings are wanted of it. Its experts are all alike, which no kernel can tell.
fn case_of(layer: &Layer) -> Result<Case> {
    let mut case = Case::generate(&layer.spec)?;
    if let Some((count, _)) = layer.experts {
        case.weights = vec![case.weights[0].clone(); count];
        case.gate = case.gate.map(|gate| vec![gate[0].clone(); count]);
        case.routing = vec![0; count + 1];
    }
    Ok(case)
}

fn time_layer(device: &Device, layer: &Layer, case: &Case, numbers: &[bf16]) -> Result<Vec<Timed>> {
    let waits = Cell::new(false);
    let copy =
        || Ok(layer_for(device, case)?.dependent_launch(!waits.replace(layer.interrupted && !waits.get())));
    let (track, [_, n, k], most) = (Track::new(device, copy)?, layer.spec.shape, most_rows(layer));
    let x = device.upload(&numbers[..most * k], [most, k])?;
    let y = device.zeros::<bf16>([most, n])?;
    let bytes = track.layer().workspace_bytes(most)?;
    let workspace = device.zeros::<u8>([bytes])?;
    let mut launch =
        Launch::new(0, x.operand(), y.operand(), device.stream().raw()).workspace(workspace.address(), bytes);

    let (int8, fp8);
    match case.weights[0].format().x.quantizer().filter(|_| layer.ready_x) {
        Some(Quantizer::Int8) => {
            int8 = x.quantize_int8()?;
            (launch.x, launch.x_scales) = (int8.values().operand(), ScalesAt::Token(int8.scales().address()));
        }
        Some(Quantizer::E4m3) => {
            fp8 = x.quantize_fp8(layer.spec.x_scaling)?;
            let at = if layer.spec.x_scaling == ActivationScaling::Block {
                ScalesAt::Block
            } else {
                ScalesAt::Token
            };
            (launch.x, launch.x_scales) = (fp8.values().operand(), at(fp8.scales().address()));
        }
        Some(Quantizer::AffineInt8) | None => {}
    }
    device.stream().synchronize()?;

    let [favourites, most_candidates] = if layer.interrupted { DECODE_CANDIDATES } else { CANDIDATES };
    let mut timings = Vec::new();
    for &tokens in &layer.tokens {
        let sums = layer.experts.map(|(count, top_k)| route(device, tokens, count, top_k)).transpose()?;
        launch.m = rows(layer, tokens);
        launch.routing = sums.as_ref().map(|sums| Routing::PrefixSums(sums.address()));
        let (task, mut ranked) =
            track.layer().task_and_choices(&launch)?.context("the CPU has no choices")?;
        let widest = ranked.iter().map(|choice| choice.product().tokens).max().unwrap_or(0);
        let has_hope =
            |choice: &Choice| Hopper::HOPELESS * choice.product().tokens >= widest.min(task.expert_tokens());
        let favourite = ranked.first().copied();
        ranked.retain(|choice| layer.interrupted || has_hope(choice) || Some(*choice) == favourite);
        if !task.request.routed && !layer.interrupted {
            drop_padded(&mut ranked, task.rounded().request.m);
        }
        // SAFETY: each tensor has room for the most rows, and outlives the timing.
        let time = |choice, timer| Ok(unsafe { track.time(&launch, choice, timer) }?);
        timings.push(Timed {
            card: device.gpu().map(|gpu| gpu.facts().name.clone()).unwrap_or_default(),
            model: layer.model.name.into(),
            layer: layer.name.into(),
            form: format!("{:?}", layer.form),
            task: StoredTask::of(&task),
            times: race(&shortlist(&ranked, favourites, most_candidates), track.lap(), time)?,
        });
    }
    Ok(timings)
}

/// Drops each choice that a likelier one equals but for a narrower tile, of which it takes as many.
fn drop_padded(ranked: &mut Vec<Choice>, m: u32) {
    let mut likeliest_width = HashMap::new();
    ranked.retain(|choice| {
        let (product, text) = (choice.product(), choice.to_string());
        let key = (product.method, m.div_ceil(product.tokens), text[product.name.len()..].to_owned());
        *likeliest_width.entry(key).or_insert(product.tokens) >= product.tokens
    });
}

/// The prefix sums for tokens that each go to `top_k` experts at random.
fn route(device: &Device, tokens: usize, experts: usize, top_k: usize) -> Result<Tensor<i32>> {
    let (rng, mut sums) = (&mut SmallRng::seed_from_u64(tokens as u64), vec![0; experts + 1]);
    for _ in 0..tokens {
        rand::seq::index::sample(rng, experts, top_k).iter().for_each(|expert| sums[expert + 1] += 1);
    }
    (1..=experts).for_each(|expert| sums[expert] += sums[expert - 1]);
    Ok(device.upload(&sums, [experts + 1])?)
}

/// One sample of each choice, and then the median of three for the favourite and those that might be the fastest.
fn race(
    choices: &[Choice],
    lap: usize,
    time: impl Fn(Choice, Timer) -> Result<f64>,
) -> Result<Vec<(String, f32)>> {
    let favourite = *choices.first().context("no kernel fits")?;
    let once = Timer { launches: lap.min(4), samples: 1, rest: Duration::ZERO };
    let estimate_us = time(favourite, once)?;
    let mut launches = (SAMPLE_US / estimate_us).ceil() as usize;
    if lap as f64 * estimate_us <= LONGEST_LAP_US {
        launches = launches.next_multiple_of(lap);
    }
    // Two at least, so that a launch starts beside another.
    let launches = launches.max(2);
    let rest = Duration::from_secs_f64(REST * 2.0 * launches as f64 * estimate_us * 1e-6);
    let heat = Timer { launches, samples: 1, rest };
    let heats = choices.iter().take(LEAST_HEATS.max((HEATS_US / estimate_us) as usize));
    let mut times = heats.map(|&choice| Ok((time(choice, heat)?, choice))).collect::<Result<Vec<_>>>()?;
    times.sort_by(|a, b| a.0.total_cmp(&b.0));

    let bound = CONTENDER * times[0].0;
    for (place, (us, choice)) in times.iter_mut().enumerate() {
        if *choice == favourite || place < MOST_CONTENDERS && *us <= bound {
            *us = time(*choice, Timer { samples: 3, ..heat })?;
        }
    }
    Ok(times
        .into_iter()
        .map(|(us, choice)| (choice.to_string(), (us * 100.0).round() as f32 / 100.0))
        .collect())
}
