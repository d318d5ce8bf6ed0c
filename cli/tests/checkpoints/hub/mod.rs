//! `MODEL` as a Hugging Face name. Every request goes to a mock that the test starts.

mod gguf;
mod mock;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use lowbit_formats::checkpoint::{Dtype, write_tensor};
use tempfile::TempDir;

use self::mock::{Mock, NAME};
use crate::model::{LAYER, Model};
use crate::samples::int4;
use crate::{assert_line, finish, lowbit_in};

/// A mock, and the home folder of its user.
struct Site {
    hub: Mock,
    home: TempDir,
}

impl Site {
    fn serving(model: &TempDir) -> Self {
        let entries = fs::read_dir(model).unwrap().map(Result::unwrap);
        let own =
            entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()));
        let others =
            ["tokenizer.json", "chat/a b#.jinja", "onnx/model.onnx"].map(|name| (name.into(), name.into()));
        Self { hub: Mock::start(own.chain(others).collect()), home: TempDir::new().unwrap() }
    }

    /// The empty environment keeps the real user's proxy, token and cache out.
    fn lowbit(&self, arguments: &str) -> Command {
        let mut command = lowbit_in(&self.home, arguments);
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint);
        command
    }

    fn inspect(&self) -> Command {
        self.lowbit(&format!("inspect {NAME}"))
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--tiny").join(path)
    }
}

fn plain(n: usize) -> Model {
    int4([n, 64], 1).plain(Dtype::F16).with_bias()
}

#[test]
fn a_model_is_fetched_once_into_the_usual_cache() {
    for folder in [int4([8, 64], 32).awq().save(), plain(8).save_sharded()] {
        let site = Site::serving(&folder);
        let expected = finish(&mut lowbit_in(&folder, "inspect ."), 0);
        assert_eq!(finish(&mut site.inspect(), 0), expected);
        let commit = fs::read_to_string(site.cached("refs/main")).unwrap();
        let snapshot = site.cached(&format!("snapshots/{commit}"));
        assert_eq!(fs::read_dir(&snapshot).unwrap().count(), fs::read_dir(&folder).unwrap().count());
        assert!(fs::canonicalize(snapshot.join("config.json")).unwrap().parent().unwrap().ends_with("blobs"));

        site.hub.requests();
        assert_eq!(finish(&mut site.inspect(), 0), expected);
        assert_eq!(site.hub.requests(), [format!("GET /api/models/{NAME}/revision/main ")]);
        assert_eq!(finish(site.inspect().env("HF_HUB_OFFLINE", "1"), 0), expected);
        assert_eq!(
            finish(site.lowbit(&format!("inspect {NAME}@{commit}")).env("HF_HUB_OFFLINE", "ON"), 0),
            expected
        );
        assert_eq!(site.hub.requests(), [""; 0]);
    }
}

#[test]
fn settings_beside_the_config_are_fetched() {
    for name in ["quantize_config.json", "quant_config.json", "quantization_config.json", "params.json"] {
        let site = Site::serving(&plain(8).save());
        site.hub.state().files.insert(name.into(), b"{}".into());
        site.inspect().output().unwrap();
        assert_eq!(fs::read(site.cached(&format!("snapshots/{}/{name}", "a".repeat(40)))).unwrap(), b"{}");
    }
}

#[test]
fn every_command_takes_a_name_and_quantize_fetches_what_it_copies() {
    let site = Site::serving(&plain(8).save());
    write_tensor(site.home.path().join("x"), "x", Dtype::F16, &[64], &[0; 128]).unwrap();
    for arguments in [
        format!("run {NAME} --layer {LAYER} --input x --output y --device cpu"),
        format!("bench {NAME} --quantize int8 --m 1 --device cpu"),
        format!("tune {NAME} --quantize int8 --max-m 1 --device emulator"),
    ] {
        assert_line(&finish(&mut site.lowbit(&arguments), 0), &[LAYER]);
    }
    let text = finish(&mut site.lowbit(&format!("quantize {NAME} --scheme int8 --output out")), 0);
    assert_eq!(fs::read(site.home.path().join("out/chat/a b#.jinja")).unwrap(), b"chat/a b#.jinja");
    assert_line(&text, &["not copied", "onnx/model.onnx"]);
    assert!(!site.hub.requests().iter().any(|request| request.contains("onnx")));
}

#[test]
fn a_download_that_stops_is_resumed_and_the_older_commit_serves_until_then() {
    let site = Site::serving(&plain(8).save());
    finish(&mut site.inspect(), 0);
    let mut state = site.hub.state();
    state.files.insert("model.safetensors".into(), plain(16).file_bytes(|_| true));
    (state.commit, state.cut) = ("b".repeat(40), Some(1000));
    drop(state);
    assert_line(&finish(&mut site.inspect(), 1), &["model.safetensors", "again to resume"]);
    assert_line(&finish(site.inspect().env("HF_HUB_OFFLINE", "1"), 0), &[" 8 x 64"]);
    assert_line(&finish(&mut site.inspect(), 0), &["16 x 64"]);
    assert!(site.hub.requests().last().unwrap().ends_with("bytes=1000-"));
    let fetched = fs::read(site.cached(&format!("snapshots/{}/model.safetensors", "b".repeat(40)))).unwrap();
    assert!(fetched == site.hub.state().files["model.safetensors"]);
}

#[test]
fn the_token_and_the_caches_place_follow_the_usual_variables() {
    let site = Site::serving(&plain(8).save());
    let path = |name: &str| site.home.path().join(name);
    site.hub.state().token = Some("secret".into());
    assert_line(&finish(&mut site.inspect(), 1), &["401", "HF_TOKEN"]);
    finish(site.inspect().env("HF_TOKEN", "secret").env("HF_HUB_CACHE", path("a")), 0);
    fs::create_dir(path("b")).and_then(|()| fs::write(path("b/token"), "secret\n")).unwrap();
    finish(site.inspect().env("HF_HOME", path("b")), 0);
    assert!(path("a/models--owner--tiny").is_dir() && path("b/hub/models--owner--tiny").is_dir());
    assert_line(
        &finish(site.inspect().env("HF_HUB_CACHE", path("a")), 0),
        &["warning", "cache's copy", "401"],
    );
}

#[test]
fn a_mistyped_path_is_not_sent_and_offline_nothing_is() {
    let site = Site::serving(&plain(8).save());
    fs::create_dir(site.home.path().join("models")).unwrap();
    for given in [
        "absent",
        "./a/b",
        "a/b/",
        "a/b/c",
        "../absent-model",
        "models/absent",
        "a/model.safetensors",
        "a/b@../c",
    ] {
        assert_line(
            &finish(&mut site.lowbit(&format!("inspect {given}")), 1),
            &[given, "no such file or folder"],
        );
    }
    assert_line(&finish(site.inspect().env("HF_HUB_OFFLINE", "true"), 1), &[NAME, "HF_HUB_OFFLINE"]);
    assert_eq!(site.hub.requests(), [""; 0]);
    assert_line(&finish(&mut site.lowbit("inspect owner/other"), 1), &["no such file or folder", "404"]);
}

#[test]
fn a_file_whose_name_leaves_the_snapshot_is_refused() {
    let site = Site::serving(&plain(8).save_sharded());
    let index = br#"{"weight_map": {"w": "../0.safetensors"}}"#;
    site.hub.state().files.insert("model.safetensors.index.json".into(), index.into());
    assert_line(&finish(&mut site.inspect(), 1), &["../0.safetensors", "outside the model's folder"]);
}
