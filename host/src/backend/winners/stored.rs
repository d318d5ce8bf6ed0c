//! The winners in memory. A device reads its file once, and again only if the file has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::entry::{Entry, call_key, layer_key};
use super::file::{TuningFile, warn_once};
use crate::backend::task::{Request, Shape};
use crate::gpu::Gpu;

/// File systems keep time in ticks, so a file that is younger than this may change again and keep its time.
const SETTLED_AFTER: Duration = Duration::from_millis(50);
/// The most layers that a warning lists.
const MOST_LISTED: usize = 12;

/// One shape's winners. They never change.
#[derive(Debug)]
pub struct Winners(Vec<Entry>);

impl Winners {
    pub fn get(&self, request: Request) -> Option<&Entry> {
        let key = call_key(request);
        self.0.iter().find(|entry| (entry.m, entry.call) == key)
    }
}

/// The usable entries of a card's file.
#[derive(Debug, Default)]
pub struct WinnersCache {
    /// The file as it was when it was read. `None` if it has to be read again.
    stamp: Option<Stamp>,
    entries: Vec<Entry>,
}

/// A path, with its file's size and time if it has one.
#[derive(Debug, PartialEq, Eq)]
struct Stamp(PathBuf, Option<(u64, SystemTime)>);

impl WinnersCache {
    /// Catches up with the file, and says whether that changed any winner.
    pub fn refresh(&mut self, gpu: &Gpu) -> bool {
        match TuningFile::of(gpu) {
            Some(file) => self.refresh_from(&file),
            None => !std::mem::take(self).entries.is_empty(),
        }
    }

    fn refresh_from(&mut self, file: &TuningFile) -> bool {
        let found = file.path().metadata().and_then(|found| Ok((found.len(), found.modified()?))).ok();
        let stamp = Stamp(file.path().into(), found);
        if self.stamp.as_ref() == Some(&stamp) {
            return false;
        }
        let is_young = found.is_some_and(|(_, time)| time.elapsed().is_ok_and(|age| age < SETTLED_AFTER));
        self.stamp = (!is_young).then_some(stamp);
        let (entries, stale): (Vec<_>, Vec<_>) = file.read().into_iter().partition(Entry::is_current);
        if !stale.is_empty() {
            warn_once(format!(
                "some entries of the tuning file {:?} are for another build of their kernels, so they are kept but \
                 not used; retune {}",
                file.path(),
                what_to_retune(&stale)
            ));
        }
        std::mem::replace(&mut self.entries, entries) != self.entries
    }

    pub fn of(&self, shape: &Shape) -> Winners {
        let layer = layer_key(shape);
        Winners(self.entries.iter().filter(|entry| entry.layer == layer).cloned().collect())
    }
}

fn what_to_retune(stale: &[Entry]) -> String {
    let mut layers = BTreeMap::<_, BTreeSet<u32>>::new();
    for entry in stale {
        layers.entry(entry.layer_in_words()).or_default().insert(entry.m);
    }
    let mut list: Vec<String> = (layers.iter().take(MOST_LISTED))
        .map(|(layer, tokens)| format!("{layer}, up to M = {}", tokens.last().unwrap_or(&0)))
        .collect();
    if layers.len() > MOST_LISTED {
        list.push(format!("and {} more layers", layers.len() - MOST_LISTED));
    }
    list.join("; ")
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use lowbit_kernels::catalog::PRODUCTS;

    use super::*;

    #[test]
    fn the_file_is_read_again_only_once_it_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let file = TuningFile::in_folder(folder.path(), "a card".into());
        let write = |m: u32, time: SystemTime| {
            let (name, fingerprint) =
                (PRODUCTS[0].name, crate::backend::winners::entry::fingerprint(PRODUCTS[0].name));
            let entry =
                serde_json::json!({"layer": "", "call": 0, "m": m, "choice": name, "kernel": fingerprint});
            let contents =
                serde_json::json!({"version": 1, "card": "a card", "kernels": "", "entries": [entry]});
            fs::write(file.path(), contents.to_string()).unwrap();
            File::options().append(true).open(file.path()).unwrap().set_modified(time).unwrap();
        };
        let mut cache = WinnersCache::default();
        let mut refresh = || (cache.refresh_from(&file), cache.entries.first().map(|entry| entry.m));
        assert_eq!(refresh(), (false, None));
        write(1, SystemTime::UNIX_EPOCH);
        assert_eq!(refresh(), (true, Some(1)));
        // With the same size and time, only a second reading could tell.
        write(2, SystemTime::UNIX_EPOCH);
        assert_eq!(refresh(), (false, Some(1)));
        write(2, SystemTime::UNIX_EPOCH + Duration::from_secs(1));
        assert_eq!(refresh(), (true, Some(2)));
        fs::remove_file(file.path()).unwrap();
        assert_eq!(refresh(), (true, None));
    }
}
