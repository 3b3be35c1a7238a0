//! Tests of confined recipes. `root` is their only root, and `secret` is its twin outside.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use ringfeed_protocol::spec::StreamSpec;
use ringfeed_source::Source;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::sources::testing::{load, numbers, ragged, save};
use crate::sources::{self, folder};

struct Site {
    _temp: TempDir,
    top: PathBuf,
}

impl Site {
    fn new() -> Site {
        let temp = tempfile::tempdir().unwrap();
        let site = Site { top: temp.path().canonicalize().unwrap(), _temp: temp };
        for name in ["root", "secret"] {
            let folder = site.path(name);
            fs::create_dir_all(folder.join("images/cat")).unwrap();
            fs::write(folder.join("images/cat/1.jpg"), name).unwrap();
            save(&folder, "x.npy", &[2], &[1, 1]);
            ragged(&folder, "a", &[vec![1], vec![2]]);
        }
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.top.join(name)
    }

    fn link(&self, name: &str, target: &str) {
        let _ = fs::remove_file(self.path(name));
        symlink(target, self.path(name)).unwrap();
    }

    /// Relative paths start above the root.
    fn unconfined(&self, source: &Value) -> Recipe {
        let spec = json!({"source": source, "batch": {"size": 1}});
        StreamSpec::parse(&spec, self.top.clone()).unwrap().recipe
    }

    fn recipe(&self, source: &Value) -> Recipe {
        let mut recipe = self.unconfined(source);
        recipe.confine(&[self.path("root")]);
        recipe
    }

    fn open(&self, source: &Value) -> Result<Box<dyn Source>, String> {
        self.open_recipe(&self.recipe(source))
    }

    fn open_recipe(&self, recipe: &Recipe) -> Result<Box<dyn Source>, String> {
        let table = recipe.source().table().unwrap();
        let opened = if recipe.source().value["kind"] == "image_folder" {
            let index =
                folder::index_with_cache(&table, &Gate::of(recipe), Some(&self.path("cache")));
            index.and_then(|index| sources::open(recipe, Arc::new(index)))
        } else {
            crate::index(recipe).and_then(|index| crate::open(recipe, Arc::new(index)))
        };
        opened.map_err(|error| error.to_string())
    }

    fn refusal(&self, source: &Value) -> String {
        let error = self.open(source).err().unwrap_or_else(|| panic!("{source} was opened"));
        self.assert_refusal(&error);
        error
    }

    fn assert_refusal(&self, error: &str) {
        let words = format!("leads outside the daemon's `roots` ({})", self.path("root").display());
        assert!(error.contains(&words), "{error}");
    }
}

fn npy(path: impl Into<Value>) -> Value {
    json!({"kind": "npy", "fields": {"x": path.into()}})
}

fn images(path: &str) -> Value {
    json!({"kind": "image_folder", "path": path})
}

/// A source for each key that takes a path, in which only that key starts with `at`.
fn every_key(at: &str) -> Vec<Value> {
    let file = |name| format!("{at}/{name}");
    let (good, x) = (npy("root/x.npy"), file("x.npy"));
    let sized = json!({"kind": "ragged", "values": "root/a-values", "offsets": "root/a-offsets", "sizes": x});
    vec![
        npy(&*x),
        npy(file("*.npy")),
        npy(file("**/x.npy")),
        npy(json!(["root/x.npy", x])),
        json!({"kind": "tokens", "path": x, "length": 1}),
        json!({"kind": "ragged", "values": file("a-values"), "offsets": "root/a-offsets"}),
        json!({"kind": "ragged", "values": "root/a-values", "offsets": file("a-offsets")}),
        json!({"kind": "mix", "sources": [good, {"kind": "concat", "sources": [npy(&*x)]}]}),
        json!({"kind": "concat", "sources": [sized]}),
        sized,
        images(&file("images")),
        images(&file("im*")),
    ]
}

#[test]
fn no_key_reaches_outside_or_tells_what_is_there() {
    let site = Site::new();
    let (absolute, held) =
        (site.path("secret").display().to_string(), File::open(site.path("secret")).unwrap());
    site.link("root/out", "../secret");
    site.link("root/far", &absolute);
    site.link("root/hop", "out/images");
    site.link("root-twin", "secret");
    let ways = [
        "secret",
        &absolute,
        "root/../secret",
        "root/out",
        "root/far",
        "root/hop/..",
        "root-twin",
        &format!("/proc/self/root{absolute}"),
        &format!("/proc/self/fd/{}", held.as_raw_fd()),
    ];
    let refusals = || {
        let sources =
            ways.iter().flat_map(|at| every_key(at).into_iter().map(move |key| (at, key)));
        Vec::from_iter(sources.map(|(at, source)| {
            let error = site.refusal(&source);
            assert!(error.contains(&format!("cannot read {at}/")), "{error}");
            error
        }))
    };
    let before = refusals();
    fs::remove_dir_all(site.path("secret")).unwrap();
    assert_eq!(refusals(), before);
}

#[test]
fn any_way_that_ends_inside_is_open() {
    let site = Site::new();
    site.link("alias", "root");
    site.link("root/back", "../alias");
    let absolute = site.path("root").display().to_string();
    // The last two must agree, or they would tell which folder exists.
    for at in [
        &absolute,
        "./root",
        "alias",
        "root/back",
        "root/images/..",
        "secret/../root",
        "none/../root",
    ] {
        for source in every_key(at) {
            numbers(&mut *site.open(&source).unwrap(), &[0]).unwrap();
        }
    }
    assert_eq!(site.open(&images("alias")).unwrap().len(), 1);
    let missing = site.open(&npy("root/y.npy")).err().unwrap();
    assert!(missing.ends_with("root/y.npy does not exist"), "{missing}");
    site.link("root/loop", "loop");
    assert!(site.open(&npy("root/loop")).err().unwrap().contains("levels of symbolic links"));
}

#[test]
fn a_glob_neither_lists_the_outside_nor_follows_a_link_there() {
    let site = Site::new();
    site.refusal(&npy("*/x.npy"));
    site.link("root/y.npy", "../secret/x.npy");
    assert!(site.refusal(&npy("root/*.npy")).contains("root/y.npy"));
    site.link("root/out", "../secret");
    for glob in ["root/o*/x.npy", "root/o*/*"] {
        assert!(site.refusal(&npy(glob)).contains("root/out/"));
    }
}

#[test]
fn a_link_out_of_an_image_folder_is_refused_whatever_is_there() {
    for (name, target) in [
        ("cat/2.jpg", "secret/images/cat/1.jpg"),
        ("cat/more", "secret/images/cat"),
        ("dog", "secret/images/cat"),
    ] {
        let (site, source) = (Site::new(), images("root/images"));
        site.link(&format!("root/images/{name}"), site.path(target).to_str().unwrap());
        // This leaves a listing in the cache.
        assert_eq!(site.open_recipe(&site.unconfined(&source)).unwrap().len(), 2);
        let error = site.refusal(&source);
        assert!(error.contains(&format!("root/images/{name}: ")), "{error}");
        fs::remove_dir_all(site.path("secret")).unwrap();
        assert_eq!(site.refusal(&source), error);
    }
}

#[test]
fn links_that_are_passed_over_anyway_may_lead_outside() {
    let site = Site::new();
    site.link("root/images/cat/.git", "../../../secret");
    site.link("root/images/dog", "../../secret");
    let source = json!({"kind": "image_folder", "path": "root/images", "classes": ["cat"]});
    assert_eq!(site.open(&source).unwrap().len(), 1);
}

#[test]
fn a_link_that_is_swapped_in_after_the_listing_is_refused() {
    let site = Site::new();
    let specs = [images("root/images"), npy("root/x.npy"), npy("root/x.npy")];
    let mut sources = specs.map(|spec| site.open(&spec).unwrap());
    load(&mut *sources[2], &[0]).unwrap();
    fs::remove_dir_all(site.path("root/images/cat")).unwrap();
    site.link("root/images/cat", "../../secret/images/cat");
    site.link("root/x.npy", "../secret/x.npy");
    let mut errors = || sources.each_mut().map(|source| load(&mut **source, &[0]).unwrap_err());
    let before = errors();
    before.iter().for_each(|error| site.assert_refusal(&error.to_string()));
    assert!(before.iter().all(|error| error.is_io()));
    fs::remove_dir_all(site.path("secret")).unwrap();
    assert_eq!(errors(), before);
}

#[test]
fn a_link_that_comes_and_goes_is_never_followed() {
    let site = Site::new();
    let gate = Gate::of(&site.recipe(&json!({})));
    site.link("root/images/other", "../../secret/images/cat");
    site.link("root/images/cat/other", site.path("secret/images/cat/1.jpg").to_str().unwrap());
    for [a, b] in [["cat/1.jpg", "cat/other"], ["cat", "other"]] {
        let [a, b] = [a, b].map(|name| site.path("root/images").join(name));
        let swap = || renameat2(AT_FDCWD, &a, AT_FDCWD, &b, RenameFlags::RENAME_EXCHANGE).unwrap();
        let (is_done, mut reads, mut leaks, mut errors) = (AtomicBool::new(false), 0, 0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    (0..2).for_each(|_| swap());
                }
            });
            while leaks == 0 && (reads + errors < 5000 || reads == 0 || errors == 0) {
                let opened = gate.open(&site.path("root/images/cat/1.jpg"));
                match opened.and_then(|(file, _)| io::read_to_string(file)) {
                    Ok(text) if text == "root" => reads += 1,
                    Ok(_) => leaks += 1,
                    Err(_) => errors += 1,
                }
            }
            is_done.store(true, Ordering::Relaxed);
        });
        assert_eq!(leaks, 0);
    }
}
