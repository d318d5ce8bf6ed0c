//! Models by name, in the cache that Hugging Face's own tools share.

mod gguf;
mod name;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::Cache;
use lowbit_formats::checkpoint::Export;
use serde::Deserialize;

pub use self::name::Name;
use self::name::stays_inside;
use self::server::{Listing, Server};
use crate::text::warn;

/// Which of a model's files a command needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    /// The weights, and the settings that say how to read them.
    Layers,
    /// Those, and all that a quantised copy inherits.
    Copy,
}

/// One commit of a model, in the cache.
pub struct Snapshot {
    pub folder: PathBuf,
    /// Every file that the commit has, fetched or not. `None` if the Hub did not say.
    pub listed: Option<Vec<String>>,
    /// The file to open, where one GGUF model was chosen from the folder.
    pub gguf: Option<PathBuf>,
}

impl Snapshot {
    /// For what the cache has: chooses among the GGUF files there, if the name has a variant.
    pub fn with_variant(self, name: &Name) -> Result<Self> {
        if name.variant.is_none() {
            return Ok(self);
        }
        let parts =
            gguf::choose(&gguf::files_in(&self.folder), name.variant.as_deref()).context("in the cache")?;
        Ok(Self { gguf: Some(self.folder.join(&parts[0])), ..self })
    }
}

pub struct Hub {
    cache: Cache,
    /// `None` offline.
    server: Option<Server>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Hub {
    /// Follows the variables of `huggingface_hub`, of which `hf-hub` knows only `HF_HOME`.
    pub fn from_environment() -> Result<Self> {
        let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let usual = home.map(|home| Cache::new(home.join("hub")));
        let token = variable("HF_TOKEN").or_else(|| usual.as_ref()?.token());
        let cache = folder("HF_HUB_CACHE").map(Cache::new).or(usual);
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            cache: cache.context("and Hugging Face's cache has no folder; set HF_HOME")?,
            server: (!offline).then(|| Server::new(&endpoint, token)),
        })
    }

    /// What the cache has, with no request.
    pub fn cached(&self, name: &Name) -> Option<Snapshot> {
        let root = self.root(name);
        let commit = fs::read_to_string(root.join("refs").join(&name.revision));
        let commit = commit.as_deref().map_or(name.revision.as_str(), str::trim);
        let folder = self.cache.repo(name.repo()).pointer_path(commit);
        (stays_inside(commit) && folder.is_dir()).then_some(Snapshot { folder, listed: None, gguf: None })
    }

    /// The model's newest commit, with the wanted files fetched if the cache lacks them.
    pub fn snapshot(&self, name: &Name, wanted: Wanted) -> Result<Snapshot> {
        let Some(server) = &self.server else {
            let cache = self.cache.path().display();
            let absent = || format!("nor is that model in {cache}, and HF_HUB_OFFLINE forbids fetching it");
            return self.cached(name).with_context(absent)?.with_variant(name);
        };
        let failed = || format!("nor can a model of that name be fetched from {}", server.endpoint());
        match (server.list(name), self.cached(name)) {
            (Ok(listing), _) => self.fetch(server, name, listing, wanted).with_context(failed),
            (Err(error), Some(cached)) => {
                warn(format_args!("using the cache's copy of {}, which may be old: {error:#}", name.id));
                cached.with_variant(name)
            }
            (Err(error), None) => Err(error.context(failed())),
        }
    }

    fn root(&self, name: &Name) -> PathBuf {
        self.cache.path().join(name.repo().folder_name())
    }

    fn fetch(&self, server: &Server, name: &Name, listing: Listing, wanted: Wanted) -> Result<Snapshot> {
        let Listing { commit, files } = listing;
        let repo = self.cache.repo(name.repo());
        let folder = repo.pointer_path(&commit);
        let fetch = |file: &str| {
            self.fetch_file(server, name, &commit, file).with_context(|| format!("fetching `{file}`"))
        };
        let mut gguf = None;
        if name.variant.is_some() || gguf::are_the_only_weights(&files) {
            ensure!(
                wanted == Wanted::Layers,
                "it is a GGUF model; start from the f16, bf16 or f32 model in safetensors"
            );
            let parts = gguf::choose(&files, name.variant.as_deref())?;
            parts.iter().try_for_each(|part| fetch(part))?;
            gguf = Some(folder.join(&parts[0]));
        } else {
            let entry = entry_file(&files)?;
            // The weights come last, so that a snapshot that opens has its settings.
            let is_needed = |file: &&String| {
                holds_settings(file) || (wanted == Wanted::Copy && Export::omits(Path::new(file)).is_none())
            };
            files.iter().filter(is_needed).try_for_each(|file| fetch(file))?;
            fetch(entry)?;
            if entry.ends_with(".json") {
                shards_of(&folder.join(entry))?.iter().try_for_each(|shard| fetch(shard))?;
            }
        }
        // Only now, so that an offline run keeps the older snapshot until this one is whole.
        if name.revision != commit && self.cached(name).is_none_or(|older| older.folder != folder) {
            repo.create_ref(&commit).context("writing to the cache")?;
        }
        Ok(Snapshot { folder, listed: Some(files), gguf })
    }

    /// A snapshot's file is a link to a blob, which commits share.
    fn fetch_file(&self, server: &Server, name: &Name, commit: &str, file: &str) -> Result<()> {
        ensure!(stays_inside(file), "it is outside the model's folder");
        let link = self.cache.repo(name.repo()).pointer_path(commit).join(file);
        if link.exists() {
            return Ok(());
        }
        let remote = server.describe(name, commit, file)?;
        let blobs = self.root(name).join("blobs");
        let locks = self.cache.path().join(".locks").join(name.repo().folder_name());
        for folder in [&blobs, &locks, link.parent().unwrap_or(&link)] {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let lock = File::create(locks.join(format!("{}.lock", remote.etag)))?;
        lock.lock()?;
        let blob = blobs.join(&remote.etag);
        if !blob.exists() {
            let partial = blobs.join(format!("{}.incomplete", remote.etag));
            server.download(&remote, file, &partial)?;
            fs::rename(partial, &blob)?;
        }
        // Another process may have linked it meanwhile, or a link may have lost its blob.
        if !link.exists() {
            let _ = fs::remove_file(&link);
            #[cfg(unix)]
            {
                let up = "../".repeat(Path::new(file).components().count() + 1);
                std::os::unix::fs::symlink(format!("{up}blobs/{}", remote.etag), &link)?;
            }
            #[cfg(not(unix))]
            fs::hard_link(&blob, &link)?;
        }
        Ok(())
    }
}

/// Whether it may say how the weights are read. Each quantiser has its own `*config.json`, and all are small.
fn holds_settings(file: &str) -> bool {
    !file.contains('/') && (file.ends_with("config.json") || file == "params.json")
}

/// The file that opening the folder will start from.
fn entry_file(files: &[String]) -> Result<&str> {
    let at_top = || files.iter().map(String::as_str).filter(|file| !file.contains('/'));
    let standard = ["model.safetensors", "model.safetensors.index.json"];
    if let Some(entry) = standard.into_iter().find(|name| at_top().any(|file| file == *name)) {
        return Ok(entry);
    }
    let candidates = [".safetensors.index.json", ".safetensors"]
        .map(|ending| at_top().filter(|file| file.ends_with(ending)).collect::<Vec<_>>());
    let candidates = candidates.iter().find(|candidates| !candidates.is_empty());
    let candidates =
        candidates.context("it has no .safetensors file and no .gguf file; lowbit reads no other kind")?;
    ensure!(
        candidates.len() == 1,
        "it has several sets of weights ({}); download one, and give its path",
        candidates.join(", ")
    );
    Ok(candidates[0])
}

fn shards_of(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = fs::read_to_string(index)?;
    let parsed: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not an index of shards", index.display()))?;
    Ok(parsed.weight_map.into_values().collect())
}
