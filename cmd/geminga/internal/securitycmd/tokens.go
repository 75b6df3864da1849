package securitycmd

import (
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/auth"
)

func refuseUnknownVerb(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	return cli.Usagef("%s has no verb %.20q; see `%s --help`", cmd.Name(), args[0], cmd.CommandPath())
}

func Tokens() *cobra.Command {
	return cli.Group(&cobra.Command{
		Use:   "tokens",
		Args:  refuseUnknownVerb,
		Short: "Make keys and tokens",
		Example: `  geminga tokens create-secret-key --output secret.key
  geminga tokens create --secret-key secret.key --subject billing --expiry-time 30d`,
	}, createSecretCommand(), createKeyPairCommand(), createTokenCommand(), showTokenCommand(), validateTokenCommand())
}

func createSecretCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create-secret-key",
		Short: "Make a secret that both signs and checks tokens (HS256)",
		Args:  cli.NoArguments,
	}
	output := cmd.Flags().StringP("output", "o", "", "new `file` for the secret, in place of standard output")
	encoded := cmd.Flags().BoolP("base64", "b", false, "write it in base64")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		secret := auth.NewSecret()
		if *encoded {
			secret = base64.StdEncoding.AppendEncode(nil, secret)
		}
		if *output != "" {
			return createFiles(newFile{*output, secret, privateFileMode})
		}
		_, err := cmd.OutOrStdout().Write(secret)
		return err
	}
	return cmd
}

func createKeyPairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create-key-pair --output-private-key FILE --output-public-key FILE",
		Short: "Make a private key that signs tokens, and the public key that checks them",
		Args:  cli.NoArguments,
	}
	algorithm := cmd.Flags().StringP("signature-algorithm", "a", "RS256", "`algorithm`: RS256, ES256, ES384, ES512 or EdDSA")
	privateFile := cmd.Flags().String("output-private-key", "", "new `file` for the private key")
	publicFile := cmd.Flags().String("output-public-key", "", "new `file` for the public key")
	cmd.RunE = func(*cobra.Command, []string) error {
		if *privateFile == "" || *publicFile == "" {
			return cli.Usagef("create-key-pair needs --output-private-key and --output-public-key")
		}
		privateKey, publicKey, err := auth.NewKeyPair(*algorithm)
		if err != nil {
			return cli.Usage(err)
		}
		return createFiles(newFile{*privateFile, privateKey, privateFileMode}, newFile{*publicFile, publicKey, publicFileMode})
	}
	return cmd
}

func createTokenCommand() *cobra.Command {
	var claims auth.Claims
	var validFor time.Duration
	cmd := &cobra.Command{
		Use:   "create --subject ROLE (--secret-key FILE | --private-key FILE)",
		Short: "Make a token for a role",
		Args:  cli.NoArguments,
	}
	flags := cmd.Flags()
	flags.StringVarP(&claims.Role, "subject", "s", "", "the `role`")
	flags.VarP(cli.Duration(&validFor, 0), "expiry-time", "e", "how long it is valid, such as 12h, 30d or 1y (default for ever)")
	flags.StringVar(&claims.Issuer, "issuer", "", "its iss `claim`")
	flags.StringVar(&claims.Audience, "audience", "", "its aud `claim`")
	secret := flags.String("secret-key", "", "`file` of the secret")
	privateKey := flags.String("private-key", "", "`file` of the private key")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := auth.CheckRole(claims.Role); err != nil {
			return cli.Usagef("--subject: %w", err)
		}
		if cmd.Flags().Changed("expiry-time") {
			if validFor < time.Second {
				return cli.Usagef("--expiry-time must be at least 1s; leave it out for a token that never expires")
			}
			claims.Expires = time.Now().Add(validFor)
		}
		key, err := chooseKey(*secret, "--private-key", *privateKey, auth.ParsePrivateKey)
		if err != nil {
			return err
		}
		token, err := key.Sign(claims)
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), token)
		}
		return err
	}
	return cmd
}

// chooseKey reads whichever of a secret and half of a pair is given, as a path or a file: URL.
func chooseKey(secret, halfFlag, half string, parseHalf func([]byte) (auth.Key, error)) (auth.Key, error) {
	if cli.CountNonEmpty(secret, half) != 1 {
		return auth.Key{}, cli.Usagef("give either --secret-key or %s", halfFlag)
	}
	flag, parse := halfFlag, parseHalf
	if secret != "" {
		flag, parse = "--secret-key", auth.ParseSecret
	}
	path := strings.TrimPrefix(strings.TrimPrefix(secret+half, "file://"), "file:")
	if _, err := os.Stat(path); err != nil { // not repeated, as it may be the key itself
		return auth.Key{}, fmt.Errorf("%s must name a file that exists", flag)
	}
	return auth.ReadKey(path, parse)
}

// withTokenArgument has a command take a token in the ways that `pulsar tokens` does.
func withTokenArgument(cmd *cobra.Command, use func(token string) (string, error)) *cobra.Command {
	file := cmd.Flags().StringP("token-file", "f", "", "`file` that holds the token")
	stdin := cmd.Flags().BoolP("stdin", "i", false, "read the token from standard input")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var token string
		switch {
		case len(args) == 1 && *file == "" && !*stdin:
			token = args[0]
		case len(args) == 0 && *file != "" && !*stdin:
			token, err = cli.ReadSecretFile("--token-file", *file)
		case len(args) == 0 && *file == "" && *stdin:
			token, err = cli.ReadSecret("standard input", cmd.InOrStdin())
		default:
			return cli.Usagef("%s takes one token: as its argument, by --token-file or by --stdin", cmd.Name())
		}
		if err != nil {
			return err
		}
		text, err := use(token)
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), text)
		}
		return err
	}
	return cmd
}

func showTokenCommand() *cobra.Command {
	return withTokenArgument(&cobra.Command{Use: "show [TOKEN]", Short: "Print what a token says, without checking it"}, func(token string) (string, error) {
		header, claims, err := auth.Decode(token)
		return fmt.Sprintf("%s\n---\n%s", header, claims), err
	})
}

func validateTokenCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "validate [TOKEN] (--secret-key FILE | --public-key FILE)", Short: "Check a token, and print its claims"}
	secret := cmd.Flags().String("secret-key", "", "`file` of the secret")
	publicKey := cmd.Flags().String("public-key", "", "`file` of the public key")
	return withTokenArgument(cmd, func(token string) (string, error) {
		key, err := chooseKey(*secret, "--public-key", *publicKey, auth.ParsePublicKey)
		if err != nil {
			return "", err
		}
		if _, err := key.Verify(token); err != nil {
			return "", err
		}
		_, claims, err := auth.Decode(token)
		return string(claims), err
	})
}
