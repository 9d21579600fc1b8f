use std::fs;

use ashlar_image_builder::contents::Format;
use ashlar_image_builder::keys::{self, Keys};

use crate::fixture::{Project, assert_says, shared_keys};

#[test]
fn new_keys_are_private_readable_by_openssl_and_never_replaced() {
    let project = Project::new();
    keys::generate(&project.path("new/keys"), "web").unwrap();
    assert_eq!(project.sh("stat -c %a new/keys/*.key"), "600\n".repeat(7));
    project
        .sh("cd new/keys; for key in PK KEK db pcr release owner; do openssl pkey -noout -in $key.key; done");
    project.sh("cd new/keys; for name in PK KEK db; do openssl verify -check_ss_sig -CAfile $name.crt $name.crt; done");

    let trust = Keys::load(&project.path("new"), &Default::default()).unwrap().trust();
    assert_eq!(trust.owner, [(&keys::owner_key(&project.path("new")).unwrap()).into()]);
    assert_eq!(
        trust.recovery,
        keys::recovery_identity(&project.path("new")).unwrap().to_public().to_string()
    );

    let before = project.sh("cat new/keys/* | sha256sum");
    assert_says(
        &keys::generate(&project.path("new/keys"), "web").unwrap_err().to_string(),
        &["never replaced"],
    );
    assert_eq!(project.sh("cat new/keys/* | sha256sum"), before);
}

#[test]
fn a_build_needs_three_private_keys_until_a_list_changes() {
    let mut project = Project::new();
    project.sh("mkdir safe; mv keys/{PK,KEK,owner,recovery}.key safe");
    project.build(&[Format::Disk]);

    project.contents.secure_boot.extra_db = vec![shared_keys("other").join("db.crt")];
    assert_says(&project.failure(), &["certificates for db have changed", "KEK.key is missing"]);
    project.sh("cp safe/KEK.key keys");
    project.build(&[Format::Disk]);
    project.sh("rm keys/KEK.key");
    project.build(&[Format::Disk]);
}

#[test]
fn keys_as_windows_and_other_tools_save_them_give_the_same_image() {
    let project = Project::new();
    project.build(&[Format::Netboot]);
    project.sh("mv out before; cd keys
        openssl rsa -in db.key -traditional -out db.key
        openssl x509 -in db.crt -text -out db.crt
        openssl x509 -in PK.crt -outform der -out PK.crt
        sed -i 's/.*/# ours\\n\\n  \\U& \\E# since May/' release.pub");
    for name in
        ["db.key", "db.crt", "KEK.crt", "pcr.key", "release.key", "release.pub", "owner.pub", "recovery.pub"]
    {
        let path = project.path("keys").join(name);
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', " \r\n")))
            .unwrap();
    }
    project.sh("tr -d '\\n' < keys/release.pub > old-mac; mv old-mac keys/release.pub");
    project.build(&[Format::Netboot]);
    project.sh("diff -r out before");
}

#[test]
fn a_wrong_key_is_named_and_never_quoted() {
    let other = shared_keys("other");
    let faults = [
        ("cp keys/PK.key keys/db.key", "db.key is not the key of the certificate"),
        (&format!("cp {}/release.pub keys", other.display()), "release.pub does not list it"),
        ("cp keys/release.key keys/pcr.key", "pcr.key is not an RSA private key"),
        ("cp keys/owner.key keys/owner.pub", "owner.pub:1: a public key is 64 hexadecimal digits"),
        ("echo '# none' > keys/owner.pub", "owner.pub lists no key"),
        ("cp keys/recovery.key keys/recovery.pub", "recovery.pub must hold one X25519 age key"),
        ("cat keys/PK.crt >> keys/db.crt", "db.crt holds 2 certificates"),
        ("truncate -s 2M keys/db.crt", "over 1 MiB"),
        ("rm keys/db.key", "db.key is missing"),
    ];
    for (command, cause) in faults {
        let project = Project::new();
        project.sh(command);
        let failure = project.failure();
        assert_says(&failure, &[cause]);
        assert!(!failure.contains("AGE-SECRET") && !failure.contains("PRIVATE KEY"), "{failure}");
    }
}
