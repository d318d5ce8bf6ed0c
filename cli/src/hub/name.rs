//! A model's name on the Hub.

use std::path::{Component, Path};

use hf_hub::{Repo, RepoType};

/// Endings that show a path, although the Hub would allow them in a name.
const FILE_ENDINGS: [&str; 6] = [".safetensors", ".json", ".gguf", ".bin", ".pt", ".pth"];

pub struct Name {
    /// `OWNER/NAME`, or for the oldest models `NAME` alone.
    pub id: String,
    /// Which of several GGUF models, such as `Q4_K_M`.
    pub variant: Option<String>,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (id, variant) = id.split_once(':').map_or((id, None), |(id, variant)| (id, Some(variant)));
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        let is_valid = id.split('/').count() <= 2
            && id.split('/').chain(revision.split('/')).chain(variant).all(is_word)
            // The cache writes a slash as two dashes.
            && !id.contains("--")
            && !FILE_ENDINGS.iter().any(|ending| id.ends_with(ending));
        is_valid.then(|| Self {
            id: id.to_owned(),
            variant: variant.map(str::to_owned),
            revision: revision.to_owned(),
        })
    }

    pub fn owner(&self) -> Option<&str> {
        self.id.split_once('/').map(|(owner, _)| owner)
    }

    pub fn repo(&self) -> Repo {
        Repo::with_revision(self.id.clone(), RepoType::Model, self.revision.clone())
    }
}

/// Whether a name that a server gave stays inside the folder that it is joined to.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
