//! Special registers, the warp's exchanges, and ordinary loads and stores.

use crate::case::{Case, UNTOUCHED, Want, random_bytes, words};

fn warp() -> Case {
    const BLOCKS: usize = 3;
    const FIELDS: [&str; 8] = [
        "thread_index",
        "block_index",
        "block_count",
        "shared_base",
        "shuffle",
        "warp_max",
        "elect_one's count",
        "elect_one again",
    ];
    let input = random_bytes(BLOCKS * 64 * 8);
    let (values, sources): (Vec<u32>, Vec<u32>) =
        words(&input).chunks(2).map(|pair| (pair[0], pair[1])).unzip();
    let mut wants = vec![u32::from_le_bytes([UNTOUCHED; 4]); 4];
    wants[0] = *values.iter().max().unwrap();
    for (index, source) in sources.into_iter().enumerate() {
        let warp = &values[index / 32 * 32..][..32];
        wants.extend([index as u32 % 64, index as u32 / 64, BLOCKS as u32, 0]);
        wants.extend([warp[source as usize % 32], *warp.iter().max().unwrap(), 33, 1]);
    }
    let mut case =
        Case::new("the warp", "probe_warp", 64, input, wants.into_iter().map(Want::Bits).collect());
    (case.config.grid[0], case.config.shared_bytes, case.config.dependent) = (BLOCKS as u32, 16, true);
    case.describe = Box::new(|word| match word.checked_sub(4) {
        Some(word) => format!("{} in thread {}", FIELDS[word % 8], word / 8),
        None => "raise_global_u32".into(),
    });
    case
}

fn memory() -> Case {
    let input = random_bytes(2048);
    let mut output = Vec::new();
    for width in [16, 8, 4, 2, 1] {
        output.extend(input[output.len()..][..64 * width].chunks(width).rev().flatten());
    }
    output.resize(2048, UNTOUCHED);
    for thread in (0..64).flat_map(|thread| [thread, 63 - thread]) {
        output.extend([
            input[1920 + thread],
            0,
            0,
            0,
            input[1792 + 2 * thread],
            input[1793 + 2 * thread],
            0,
            0,
        ]);
    }
    let mut case = Case::new("loads and stores", "probe_memory", 64, input, Want::bytes(&output));
    case.config.shared_bytes = 2048;
    case
}

fn matrices() -> Case {
    let input = random_bytes(512);
    let rows: Vec<[u16; 8]> = bytemuck::pod_collect_to_vec(&input);
    let element = |matrix: usize, row: usize, column: usize| rows[5 * (8 * matrix + row) % 32][column];
    let mut output = [[0; 8]; 128];
    for lane in 0..32 {
        output[lane] = std::array::from_fn(|i| element(i / 2, lane / 4, 2 * (lane % 4) + i % 2));
        output[32 + 3 * lane % 32] = std::array::from_fn(|i| element(lane / 8, i, lane % 8));
        output[64 + lane] = std::array::from_fn(|i| element(i / 2, 2 * (lane % 4) + i % 2, lane / 4));
        output[96 + 3 * lane % 32] = rows[5 * lane % 32];
    }
    let wants = Want::bytes(bytemuck::cast_slice(&output));
    let mut case = Case::new("ldmatrix and stmatrix", "probe_matrices", 32, input, wants);
    case.config.shared_bytes = 1536;
    case
}

/// Every word is written only if no two threads saw the same count.
fn counter() -> Case {
    let wants = (0..64).map(|_| Want::Bits(3 * 64)).collect();
    let mut case = Case::new("add_shared_u32", "probe_counter", 64, vec![0; 4], wants);
    case.config.shared_bytes = 16;
    case
}

/// There are more blocks than a card holds at once, and every word is right only if they all took their turns in order.
fn relay() -> Case {
    const BLOCKS: u32 = 5000;
    let (input, start) = (random_bytes(128 * BLOCKS as usize), u32::from_le_bytes([UNTOUCHED; 4]));
    let mut wants = vec![start + BLOCKS, start + BLOCKS, start];
    for warp in words(&input).chunks(32) {
        wants.push(warp.iter().fold(wants[wants.len() - 1], |sum, &word| sum.wrapping_add(word)));
    }
    let name = "add_global_u32, count_up, wait_for_count, warp_sum";
    let mut case = Case::new(name, "probe_relay", 32, input, wants.into_iter().map(Want::Bits).collect());
    (case.config.grid[0], case.params.variant) = (BLOCKS, start);
    case
}

/// There are more blocks than a card holds at once, so it ends only if they start in order.
fn chain() -> Case {
    const BLOCKS: u32 = 6000;
    let (input, untouched) = (random_bytes(128 * BLOCKS as usize), u32::from_le_bytes([UNTOUCHED; 4]));
    let (mut wants, mut sums) = (Vec::new(), [0u32; 32]);
    for warp in words(&input).chunks(32) {
        sums = std::array::from_fn(|lane| sums[lane].wrapping_add(warp[lane]));
        wants.extend([0x89ab_cdef, 0x0123_4567, untouched, untouched].into_iter().chain(sums));
    }
    let name = "rely_on_block_order, raise_flag, wait_for_flag";
    let mut case = Case::new(name, "probe_chain", 32, input, wants.into_iter().map(Want::Bits).collect());
    case.config.grid[0] = BLOCKS;
    case
}

pub fn registers() -> Case {
    let input = random_bytes(1024);
    let wants = Want::bytes(&input);
    Case::new("release_registers, claim_registers", "probe_registers", 256, input, wants)
}

pub fn cases() -> Vec<Case> {
    vec![warp(), memory(), counter(), relay(), chain(), matrices()]
}
