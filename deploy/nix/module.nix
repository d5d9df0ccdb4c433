{
  config,
  lib,
  pkgs,
  utils,
  ...
}:
let
  cfg = config.services.potluck;
  home = "/var/lib/potluck";

  # Spelt as config.toml may spell them.
  settings = lib.mapAttrs' (name: value: {
    name = builtins.replaceStrings [ "_" ] [ "-" ] name;
    inherit value;
  }) cfg.settings;

  flag =
    name: value:
    if builtins.isBool value then
      lib.optional value "--${name}"
    else
      map (each: "--${name}=${toString each}") (lib.toList value);

  number = value: if builtins.isString value then builtins.fromJSON value else value;
  isLocal = builtins.match "127\\..*|::1|localhost" (settings.host or "localhost") != null;

  # By the variable that tells the node where each one is.
  credentials = lib.filterAttrs (_: file: file != null) {
    POTLUCK_SECRET_FILE = cfg.secretFile;
    POTLUCK_API_KEY_FILE = cfg.apiKeyFile;
    HF_TOKEN_PATH = cfg.hubTokenFile;
  };

  environment =
    folder:
    lib.mapAttrs (name: _: "${folder}/${name}") credentials
    // {
      POTLUCK_HOME = home;
      POTLUCK_CACHE = "/var/cache/potluck";
    };

  # For `invite` and the other commands that only a node's owner may run.
  ownerCommand = pkgs.writeShellScriptBin "potluck-owner" ''
    ${lib.concatStringsSep "\n" (
      lib.mapAttrsToList (name: value: "export ${name}=${value}") (
        environment "/run/credentials/potluck.service"
      )
    )}
    exec ${lib.getExe cfg.package} "$@"
  '';

  # DeviceAllow covers only drivers that are loaded, and the sandbox can't load this one itself.
  drivers = lib.optional (cfg.acceleration == "cuda") "modprobe@nvidia_uvm.service";

  gpu = lib.optionalAttrs (cfg.acceleration != null) {
    DeviceAllow = [
      "char-drm rw"
      "char-nvidia* rw"
    ];
    SupplementaryGroups = [
      "render"
      "video"
    ];
  };

  # Left out: MemoryDenyWriteExecute stops GPU drivers' compilers, and ProcSubset hides free memory.
  sandbox = {
    CapabilityBoundingSet = "";
    DevicePolicy = "closed";
    LockPersonality = true;
    NoNewPrivileges = true;
    PrivateTmp = true;
    ProtectClock = true;
    ProtectControlGroups = true;
    ProtectHome = true;
    ProtectHostname = true;
    ProtectKernelLogs = true;
    ProtectKernelModules = true;
    ProtectKernelTunables = true;
    ProtectProc = "invisible";
    ProtectSystem = "strict";
    RemoveIPC = true;
    RestrictAddressFamilies = "AF_INET AF_INET6 AF_UNIX AF_NETLINK"; # Netlink lists our addresses.
    RestrictNamespaces = true;
    RestrictRealtime = true;
    RestrictSUIDSGID = true;
    SystemCallArchitectures = "native";
    SystemCallErrorNumber = "EPERM";
    SystemCallFilter = "@system-service";
  };
in
{
  imports = [ ./options.nix ];

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = !(settings ? api-key || settings ? join);
        message = "services.potluck.settings end up in the Nix store. Use apiKeyFile in place of api-key, and secretFile in place of join.";
      }
      {
        assertion = !builtins.any (lib.hasPrefix builtins.storeDir) (builtins.attrValues credentials);
        message = "A secret of services.potluck is in the Nix store, which everyone can read. Name a file outside it, such as \"/run/secrets/potluck\".";
      }
      {
        assertion = isLocal || cfg.apiKeyFile != null || settings ? api-key-file;
        message = "services.potluck.settings.host opens the API to the network, so it needs services.potluck.apiKeyFile.";
      }
    ];

    environment.systemPackages = [
      cfg.package
      ownerCommand
    ];

    # It is what fills /run/opengl-driver.
    hardware.graphics.enable = lib.mkIf (cfg.acceleration != null) (lib.mkDefault true);

    networking.firewall = lib.mkIf cfg.openFirewall {
      allowedTCPPorts = map number (
        [ (settings.mesh-port or 8374) ] ++ lib.optional (!isLocal) (settings.port or 8373)
      );
      allowedUDPPorts = lib.optional (!(settings.no-discovery or false)) 5353;
    };

    users.groups.potluck = { };
    users.users.potluck = {
      isSystemUser = true;
      group = "potluck";
      inherit home;
    };

    systemd.services.potluck = {
      description = "Potluck node";
      wantedBy = [ "multi-user.target" ];
      wants = [ "network-online.target" ] ++ drivers;
      after = [ "network-online.target" ] ++ drivers;
      environment = environment "%d" // {
        POTLUCK_SERVICE = "0"; # Its flags are not remembered, and `potluck config` outlasts them.
      };

      serviceConfig = {
        Type = "exec";
        ExecStart = utils.escapeSystemdExecArgs (
          [
            (lib.getExe cfg.package)
            "up"
          ]
          ++ builtins.concatLists (lib.mapAttrsToList flag settings)
        );
        User = "potluck";
        Group = "potluck";
        StateDirectory = "potluck";
        StateDirectoryMode = "0700";
        CacheDirectory = "potluck";
        WorkingDirectory = home;
        LoadCredential = lib.mapAttrsToList (
          name: file: "${name}:${builtins.replaceStrings [ "%" ] [ "%%" ] file}"
        ) credentials;

        Restart = "on-failure";
        RestartSec = 5;
        RestartPreventExitStatus = 2; # Wrong settings.
        KillMode = "mixed"; # Stages have to outlive SIGTERM, to finish their requests.
        OOMPolicy = "continue"; # The node recovers from the loss of a stage.
        TimeoutStopSec = builtins.ceil (number (settings.drain or 25)) + 15;
      }
      // sandbox
      // gpu;
    };
  };
}
