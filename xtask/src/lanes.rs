//! Builds several families at once. A compiler uses one core, and Cargo locks its folder, so each lane has its own.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;

use anyhow::Result;

/// Each lane has to build `core` first.
const MOST_LANES: usize = 4;

/// Calls `build` with a lane's number and each item, and gives the results in order. After an error no more are begun.
pub fn run<T: Sync, R: Send>(items: &[T], build: impl Fn(usize, &T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let lanes = thread::available_parallelism().map_or(1, usize::from).min(MOST_LANES).min(items.len());
    let (waiting, results) = (Mutex::new(VecDeque::from_iter(0..items.len())), Mutex::new(Vec::new()));
    let waiting = || waiting.lock().expect("no lane panics with the lock");
    // Families are sorted by target, so this mostly leaves the first target, and its `core`, to one lane.
    let next = |lane: usize| if lane == 0 { waiting().pop_front() } else { waiting().pop_back() };
    let work = |lane: usize| {
        while let Some(index) = next(lane) {
            let result = build(lane, &items[index]).inspect_err(|_| waiting().clear());
            results.lock().expect("no lane panics with the lock").push((index, result));
        }
    };
    thread::scope(|scope| (0..lanes).for_each(|lane| drop(scope.spawn(move || work(lane)))));
    let mut results = results.into_inner().expect("no lane has panicked");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn results_keep_their_order_and_any_error_is_given() {
        let items = Vec::from_iter(0..50);
        assert_eq!(run(&items, |_, &item| Ok(item)).unwrap(), items);
        let fail = |_, &item: &i32| {
            ensure!(item != 20, "twenty");
            Ok(())
        };
        assert_eq!(run(&items, fail).unwrap_err().to_string(), "twenty");
    }
}
